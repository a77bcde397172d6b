//! Run neural networks on whatever GPU you have.
//!
//! ```no_run
//! use portfire::{Engine, Message, Options, Settings};
//!
//! let mut engine = Engine::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! let prompt = engine.encode_chat(&[Message::user("What is the capital of France?")])?;
//! println!("{}", engine.generate(&prompt, &Settings::default())?.text);
//! # Ok::<(), portfire::Error>(())
//! ```
//!
//! This crate is the public surface. The `portfire-*` crates behind it may change in any release.

pub use portfire_engine::{
    Chat, Completion, DeviceChoice, Engine, Error, FinishReason, LogProb, Options, Quant, Result, Settings,
    Stats,
};
pub use portfire_nn::Kernels;
pub use portfire_text::Message;

//! Device choice, the memory plan and the run loop.

pub mod bench;
mod chat;
pub mod compare;
pub mod device;
mod embedder;
mod engine;
mod error;
mod executor;
pub mod fetch;
pub mod interruptible;
mod load;
mod memory;
mod options;
pub mod perplexity;
mod plan;
pub mod progress;
pub mod quantize;
mod registry;
mod reply;
mod runner;
pub mod selftest;
pub mod serving;
pub mod speech;

pub use chat::Chat;
pub use embedder::Embedder;
pub use engine::Engine;
pub use error::{Error, Result};
pub use options::{Options, Quant, Settings};
pub use portfire_audio::{Audio, Segment, Transcript, Word};
pub use portfire_devices::DeviceChoice;
pub use portfire_speech::TranscribeSettings;
pub use registry::{register, register_encoder, register_family};
pub use reply::{Completion, FinishReason, LogProb, Stats};
pub use speech::{Heard, Transcriber};

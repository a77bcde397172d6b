//! Device choice, the memory plan and the run loop.

pub mod bench;
mod chat;
pub mod device;
mod engine;
mod error;
mod executor;
mod load;
mod memory;
mod options;
pub mod perplexity;
mod progress;
mod reply;
mod runner;
pub mod selftest;

pub use chat::Chat;
pub use engine::Engine;
pub use error::{Error, Result};
pub use options::{Options, Quant, Settings};
pub use portfire_devices::Request as DeviceChoice;
pub use reply::{Completion, FinishReason, LogProb, Stats};

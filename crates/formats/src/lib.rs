//! GGUF, safetensors, model settings and the Hugging Face hub.

mod activations;
pub mod blocks;
mod checkpoint;
mod config;
mod dtype;
mod error;
mod family;
mod file;
pub mod gguf;
mod hub;
mod layout;
mod locate;
mod pooling;
mod safetensors;
mod stored;
pub mod synthetic;
mod tensor;

pub use activations::Activations;
pub use checkpoint::Checkpoint;
pub use config::{Config, Rotary};
pub use dtype::DType;
pub use error::{Error, Result};
pub use pooling::{Pooling, PoolingMode};
pub use stored::TensorInfo;
pub use tensor::RawTensor;

//! GGUF, safetensors, model settings and the Hugging Face hub.

pub mod blocks;
mod checkpoint;
mod config;
mod dtype;
mod error;
mod file;
pub mod gguf;
mod hub;
mod layout;
mod locate;
mod safetensors;
mod stored;
pub mod synthetic;
mod tensor;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use dtype::DType;
pub use error::{Error, Result};
pub use stored::TensorInfo;
pub use tensor::RawTensor;

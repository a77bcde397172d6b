//! GGUF, safetensors, model settings and the Hugging Face hub.

pub mod blocks;
mod dtype;
mod error;
mod tensor;

pub use dtype::DType;
pub use error::{Error, Result};
pub use tensor::RawTensor;

//! GGUF, safetensors, model settings and the Hugging Face hub.

mod activations;
pub mod blocks;
mod checkpoint;
mod config;
mod dtype;
mod error;
mod experts;
pub mod export;
mod family;
mod file;
pub mod gguf;
mod hub;
mod layout;
mod locate;
mod mix;
mod nonlinearity;
mod pooling;
mod random;
mod safetensors;
mod stored;
pub mod synthetic;
mod tensor;

pub use activations::Activations;
pub use checkpoint::Checkpoint;
pub use config::{Config, Rotary};
pub use dtype::DType;
pub use error::{Error, Result};
pub use experts::MAX_EXPERTS;
pub use export::{Role, TRANSPOSED_SUFFIX};
pub use file::read_json;
pub use mix::Mix;
pub use nonlinearity::Activation;
pub use pooling::{Pooling, PoolingMode};
pub use stored::{Deferred, TensorInfo};
pub use tensor::RawTensor;

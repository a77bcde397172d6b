//! GGUF, safetensors and model settings.

mod activations;
mod checkpoint;
mod config;
mod converted;
mod draft;
mod error;
mod experts;
pub mod export;
mod file;
pub mod gguf;
mod heads;
pub mod layout;
mod locate;
mod mix;
mod names;
mod pooling;
mod quantization_config;
mod quantized;
mod safetensors;
mod stored;
pub mod synthetic;

pub use activations::Activations;
pub use checkpoint::Checkpoint;
pub use config::{Config, Format, GgufFormat, GgufKey, Rotary, Transform};
pub use converted::preview_gguf;
pub use draft::Draft;
pub use error::{Error, Result};
pub use export::{Role, TRANSPOSED_SUFFIX};
pub use file::read_json;
pub use heads::is_task_head;
pub use locate::Location;
pub use mix::Mix;
pub use pooling::{Pooling, PoolingMode};
pub use portfire_core::{Activation, DType, Deferred, MAX_EXPERTS, RawTensor, blocks};
pub use stored::TensorInfo;

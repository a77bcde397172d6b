//! The layers that models are made of. They take and give `[tokens, width]` tensors of f32, and any Burn
//! operation may stand between two of them.

mod attention;
mod linear;
mod mlp;
mod norm;

pub use attention::Attention;
pub use linear::{Embedding, Linear};
pub use mlp::GatedMlp;
pub use norm::RmsNorm;

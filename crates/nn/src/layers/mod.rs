//! The layers that models are made of. They take and give `[tokens, width]` tensors of f32, and any Burn
//! operation may stand between two of them.

mod attention;
mod convolution;
mod cross_attention;
mod embedding;
mod experts;
mod linear;
mod mlp;
mod norm;

pub use attention::Attention;
pub use convolution::Convolution;
pub use cross_attention::CrossAttention;
pub use embedding::Embedding;
pub use experts::Experts;
pub use linear::Linear;
pub use mlp::Mlp;
pub use norm::Norm;

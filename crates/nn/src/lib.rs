//! Operations, layers and the `Model` trait.
//!
//! Each fused operation has a plain twin: a few lines of Burn tensor code that specify it, and that run
//! in its place under `Kernels::Plain`.

mod cache;
mod error;
mod layers;
pub mod ops;
mod placement;
pub mod selftest;
mod step;
#[cfg(feature = "gpu")]
mod step_buffer;
mod weights;

use burn::tensor::{Int, Tensor};

pub use cache::{AttentionShape, Cache};
pub use error::{Error, Result};
pub use layers::{Attention, Embedding, GatedMlp, Linear, RmsNorm};
pub use placement::{Kernels, Placement};
#[cfg(feature = "gpu")]
pub use portfire_kernels::{AttentionTile, Gpu, NON_FINITE, ProductTile, Tuning, copy_bandwidth};
pub use step::{Rows, Step};
#[cfg(feature = "gpu")]
pub use step_buffer::{StepBuffer, buffer_of};
pub use weights::{Ledger, Weights};

/// A language model: a function of tokens and a step.
pub trait Model {
    /// Logits for the step's sampled rows. `tokens` holds the new tokens of every sequence, end to end.
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2>;

    /// The number of token ids, and so the width of the logits.
    fn vocabulary(&self) -> usize;
}

//! The CPU's hot operations on f32 activations, with SIMD chosen at run time, on all cores.
//!
//! Callers are compiled with little optimisation, so nothing exported here is generic or inline.
//! Slices whose lengths disagree are a fault in the caller, and panic.

#![expect(clippy::needless_range_loop, reason = "a tile indexes several small arrays in step")]

mod activation;
mod attention;
mod convolution;
mod delta;
mod experts;
mod matrix;
mod memory;
mod norm;
mod pool;
mod scoped;
mod shortlist;
mod simd;
mod softmax;
#[cfg(test)]
mod testing;

pub use activation::{activate, add_repeated, gate};
pub use attention::{AttendOptions, Cache, HeadNorms, Heads, Sequence, list_best_blocks, listed_keys};
pub use convolution::convolve;
pub use delta::delta_rule;
pub use experts::{Experts, Pick, route};
pub use matrix::{Matrix, with_fine_rounding};
pub use norm::{layer_norm, rms_norm};
pub use pool::sparing;
pub use shortlist::shortlists;
pub use simd::instruction_set;
pub use softmax::peak_and_log_sum;

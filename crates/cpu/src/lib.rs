//! The CPU's hot operations on f32 activations, with SIMD chosen at run time, on all cores.
//!
//! Callers are compiled with little optimisation, so nothing exported here is generic or inline.
//! Slices whose lengths disagree are a fault in the caller, and panic.

#![expect(clippy::needless_range_loop, reason = "a tile indexes several small arrays in step")]

mod attention;
mod matrix;
mod memory;
mod pool;
mod rowwise;
mod simd;
#[cfg(test)]
mod testing;

pub use attention::{Cache, Heads, Sequence};
pub use matrix::Matrix;
pub use rowwise::{rms_norm, silu_gate};

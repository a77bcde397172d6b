//! GGML's block layouts, to and from floats.
//!
//! These functions take slices whose lengths agree, in whole blocks, and panic otherwise.

mod codebooks;
mod dequantize;
mod fit;
mod pack;
mod quantize;
mod unpack;
mod vectors;

pub use crate::scheme::{Group, Plane, Scheme, SubField, SubScales};
pub use dequantize::dequantize;
pub use quantize::{QUANTIZE_TARGETS, quantize};
pub use unpack::unpack;

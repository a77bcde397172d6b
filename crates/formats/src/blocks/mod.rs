//! GGML's block layouts, to and from floats.
//!
//! These functions take slices whose lengths agree, in whole blocks, and panic otherwise.

mod dequantize;
mod quantize;
mod unpack;

use half::f16;

pub use dequantize::dequantize;
pub use quantize::{QUANTIZE_TARGETS, quantize};
pub use unpack::unpack;

/// 32 weights of any block type, in natural order, with unsigned codes.
///
/// | Type | Weight `i` |
/// | --- | --- |
/// | Q4_0, Q5_0, Q8_0 | `scale * (codes[i] - zero)`, where `zero` is 8, 16 or 128 |
/// | Q4_1, Q5_1 | `scale * codes[i] + min` |
/// | Q4_K, Q5_K | `scale * sub[0] * codes[i] - min * sub[1]` |
/// | Q6_K | `scale * (sub[i / 16] as i8) * (codes[i] - 32)` |
///
/// A field that the type does not use is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    pub codes: [u8; Group::LEN],
    pub scale: f16,
    pub min: f16,
    pub sub: [u8; 2],
}

impl Group {
    pub const LEN: usize = 32;
}

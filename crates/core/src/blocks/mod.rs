//! GGML's block layouts, to and from floats.
//!
//! These functions take slices whose lengths agree, in whole blocks, and panic otherwise.

mod dequantize;
mod fit;
mod pack;
mod quantize;
mod scheme;
mod unpack;

use half::f16;

pub use dequantize::dequantize;
pub use quantize::{QUANTIZE_TARGETS, quantize};
pub use scheme::{Plane, Scheme, SubField, SubScales};
pub use unpack::unpack;

/// 32 weights of any block type, in natural order, with unsigned codes. The type's [`Scheme`] says what
/// they mean. A field that the type does not use is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    pub codes: [u8; Group::LEN],
    pub scale: f16,
    pub min: f16,
    pub sub: [u8; 2],
}

impl Group {
    pub const LEN: usize = 32;
    pub const QUADS: usize = Self::LEN / 4;
}

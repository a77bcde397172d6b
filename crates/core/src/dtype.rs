//! The ways in which weights are stored.

use std::fmt;

use crate::scheme::Scheme;
use crate::scheme::SubScales::{PerGroup, PerHalf};

/// A plain float type, or one of GGML's block types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    IQ4NL,
    IQ4XS,
}

/// What the codes of the IQ4 types stand for: closer together where weights are common.
const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

struct Description {
    name: &'static str,
    ggml_id: u32,
    block_bytes: usize,
    scheme: Option<Scheme>,
}

impl DType {
    pub const ALL: [Self; 15] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::IQ4NL,
        Self::IQ4XS,
    ];

    /// A block type is its line here and its function in `blocks/unpack.rs`. Kernels follow the scheme.
    const fn description(self) -> Description {
        let (name, ggml_id, block_bytes, scheme) = match self {
            Self::F32 => ("F32", 0, 4, None),
            Self::F16 => ("F16", 1, 2, None),
            Self::BF16 => ("BF16", 30, 2, None),
            Self::Q4_0 => ("Q4_0", 2, 18, Some(Scheme::centred(4))),
            Self::Q4_1 => ("Q4_1", 3, 20, Some(Scheme::from_minimum(4))),
            Self::Q5_0 => ("Q5_0", 6, 22, Some(Scheme::centred(5))),
            Self::Q5_1 => ("Q5_1", 7, 24, Some(Scheme::from_minimum(5))),
            Self::Q8_0 => ("Q8_0", 8, 34, Some(Scheme::centred(8))),
            Self::Q2K => ("Q2_K", 10, 84, Some(Scheme::from_minimum(2).with(PerHalf))),
            Self::Q3K => ("Q3_K", 11, 110, Some(Scheme::centred(3).with(PerHalf))),
            Self::Q4K => ("Q4_K", 12, 144, Some(Scheme::from_minimum(4).with(PerGroup))),
            Self::Q5K => ("Q5_K", 13, 176, Some(Scheme::from_minimum(5).with(PerGroup))),
            Self::Q6K => ("Q6_K", 14, 210, Some(Scheme::centred(6).with(PerHalf))),
            Self::IQ4NL => ("IQ4_NL", 20, 18, Some(Scheme::from_table(IQ4_VALUES))),
            Self::IQ4XS => ("IQ4_XS", 23, 136, Some(Scheme::from_table(IQ4_VALUES).with(PerGroup))),
        };
        Description { name, ggml_id, block_bytes, scheme }
    }

    /// How codes become weights. `None` for the float types.
    pub const fn scheme(self) -> Option<Scheme> {
        self.description().scheme
    }

    /// The type's number in a GGUF file.
    pub const fn ggml_id(self) -> u32 {
        self.description().ggml_id
    }

    /// Weights in a block: 1 for the float types.
    pub const fn block_len(self) -> usize {
        match self.scheme() {
            Some(scheme) => scheme.block_len(),
            None => 1,
        }
    }

    pub const fn block_bytes(self) -> usize {
        self.description().block_bytes
    }

    /// The size of `columns` weights, which must be a whole number of blocks.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_len() * self.block_bytes()
    }

    pub const fn is_quantized(self) -> bool {
        self.scheme().is_some()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.description().name)
    }
}

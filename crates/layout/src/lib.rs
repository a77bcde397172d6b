//! How a row of weights lies on the card, and the repacking that puts it so. This is apart from the kernels
//! so that it can be optimised without them.
//!
//! A row is `[codes][high bits][shorts][pairs]`, each an array over its blocks of 32 weights:
//!
//! | Part | For each block | Types |
//! | --- | --- | --- |
//! | codes | 1 chunk of nibbles, 2 of bytes or 4 of f16 | all |
//! | high bits | 1 or 2 words | five and six bits |
//! | shorts | an f16 scale, or two 8-bit sub-scales | all but Q4_1, Q5_1 and F16 |
//! | pairs | an f16 scale and minimum, which K types share among 8 blocks | Q4_1, Q5_1 and K |
//!
//! Four blocks make a round. In a round, chunk 0 of each block comes first, then chunk 1, so that
//! neighbouring lanes, which take neighbouring blocks, read neighbouring bytes.
//!
//! Codes come in quads: four bytes in the order 0, 2, 1, 3. A quad is an operand of a packed dot product
//! as it is, and one mask away from a pair of f16 in natural order.

use portfire_formats::blocks::{Group, unpack};
use portfire_formats::{DType, RawTensor};
use rayon::prelude::*;

pub const BLOCK: usize = 32;
pub const ROUND: usize = 4;
pub const QUAD_ORDER: [usize; 4] = [0, 2, 1, 3];

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Layout {
    /// F16 or a block type.
    pub dtype: DType,
    /// Whole rounds: a row is padded with zero weights.
    pub blocks: usize,
    /// For each block: chunks of codes, words of high bits, and whether it has a short.
    pub chunks: usize,
    pub high_words: usize,
    pub has_short: bool,
    /// Blocks that share a pair, or 0 where there is none.
    pub pair_blocks: usize,
    /// The code of a zero weight, in types with no minimum.
    pub zero: u32,
}

impl Layout {
    pub fn new(dtype: DType, columns: usize) -> Self {
        let (chunks, high_words, has_short, pair_blocks, zero) = match dtype {
            DType::F32 | DType::F16 | DType::BF16 => (4, 0, false, 0, 0),
            DType::Q4_0 => (1, 0, true, 0, 8),
            DType::Q4_1 => (1, 0, false, 1, 0),
            DType::Q5_0 => (1, 1, true, 0, 16),
            DType::Q5_1 => (1, 1, false, 1, 0),
            DType::Q8_0 => (2, 0, true, 0, 128),
            DType::Q4K => (1, 0, true, 8, 0),
            DType::Q5K => (1, 1, true, 8, 0),
            DType::Q6K => (1, 2, true, 8, 32),
        };
        let dtype = if dtype.is_quantized() { dtype } else { DType::F16 };
        Self { dtype, blocks: padded_blocks(columns), chunks, high_words, has_short, pair_blocks, zero }
    }

    pub fn is_dense(self) -> bool {
        !self.dtype.is_quantized()
    }

    pub fn has_minimum(self) -> bool {
        self.pair_blocks > 0 && self.zero == 0
    }

    /// Byte offsets in a row.
    pub fn high_at(self) -> usize {
        self.blocks * self.chunks * 16
    }

    pub fn shorts_at(self) -> usize {
        self.high_at() + self.blocks * self.high_words * 4
    }

    pub fn pairs_at(self) -> usize {
        self.shorts_at() + if self.has_short { self.blocks * 2 } else { 0 }
    }

    /// Rows start on a round's 64 bytes, so that no load straddles more memory sectors than it must.
    pub fn row_bytes(self) -> usize {
        let pairs = self.blocks.checked_div(self.pair_blocks).unwrap_or(0);
        (self.pairs_at() + pairs * 4).next_multiple_of(64)
    }

    /// Words that hold one block in registers: its codes and high bits, then its short and its pair.
    pub fn registers(self) -> usize {
        self.chunks * 4 + self.high_words + 2
    }

    /// Fills the zeroed `out` with rows of `tensor`, from `first_row` on.
    pub fn repack(self, tensor: &RawTensor, first_row: usize, out: &mut [u8]) {
        assert_eq!(tensor.dtype(), self.dtype, "dense weights reach the card as F16");
        out.par_chunks_mut(self.row_bytes()).enumerate().for_each_init(
            || vec![Group::default(); tensor.columns() / BLOCK],
            |groups, (row, out)| {
                let row = tensor.row(first_row + row);
                if self.is_dense() {
                    for (i, chunk) in row.chunks(16).enumerate() {
                        out[self.chunk_at(i / 4, i % 4)..][..chunk.len()].copy_from_slice(chunk);
                    }
                } else {
                    unpack(self.dtype, row, groups);
                    groups.iter().enumerate().for_each(|(block, group)| self.put(group, block, out));
                }
            },
        );
    }

    fn chunk_at(self, block: usize, chunk: usize) -> usize {
        ((block / ROUND * self.chunks + chunk) * ROUND + block % ROUND) * 16
    }

    fn put(self, group: &Group, block: usize, row: &mut [u8]) {
        let mut write = |at: usize, bytes: &[u8]| row[at..at + bytes.len()].copy_from_slice(bytes);
        let quads: [u32; 8] =
            std::array::from_fn(|q| u32::from_le_bytes(QUAD_ORDER.map(|i| group.codes[4 * q + i])));
        if self.chunks == 2 {
            write(self.chunk_at(block, 0), bytemuck::cast_slice(&quads[..4]));
            write(self.chunk_at(block, 1), bytemuck::cast_slice(&quads[4..]));
        } else {
            let nibbles: [u32; 4] =
                std::array::from_fn(|w| quads[2 * w] & 0x0f0f_0f0f | (quads[2 * w + 1] & 0x0f0f_0f0f) << 4);
            write(self.chunk_at(block, 0), bytemuck::cast_slice(&nibbles));
        }
        let bits = self.high_words;
        for word in 0..bits {
            let mask = 0x0101_0101 * ((1 << bits) - 1);
            let quads = quads[word * 8 / bits..][..8 / bits].iter().enumerate();
            let high = quads.fold(0, |high, (i, quad)| high | (quad >> 4 & mask) << (i * bits));
            write(self.high_at() + (block * bits + word) * 4, &u32::to_le_bytes(high));
        }
        if self.has_short {
            let short = if self.pair_blocks > 0 { group.sub } else { group.scale.to_le_bytes() };
            write(self.shorts_at() + block * 2, &short);
        }
        if let Some(pair) = block.checked_div(self.pair_blocks) {
            write(self.pairs_at() + pair * 4, bytemuck::cast_slice(&[group.scale, group.min]));
        }
    }
}

pub fn padded_blocks(columns: usize) -> usize {
    columns.div_ceil(BLOCK).next_multiple_of(ROUND)
}

//! Where the cache keeps its keys and values.
//!
//! A page holds, for each head, blocks of [`KEYS`] positions. A block is its keys, transposed so that a
//! lane is a position, and then its values, where a lane is an element. Neither product adds across lanes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::Heads;
use crate::memory;
use crate::simd::LANES;

/// Positions in a block.
pub const KEYS: usize = 32;

pub struct Pages {
    halves: MmapMut,
    heads: Heads,
    count: usize,
    page_size: usize,
}

/// The bits of one head's f16 keys and values, for a run of positions.
pub struct Block<'a> {
    pub positions: Range<usize>,
    /// `[dim, KEYS]`
    pub keys: &'a [[[u16; LANES]; KEYS / LANES]],
    /// `[KEYS, dim]`, with `dim` rounded up to whole vectors.
    pub values: &'a [[u16; LANES]],
}

impl Pages {
    pub fn new(heads: Heads, count: usize, page_size: usize) -> Self {
        let blocks = count * heads.key_value * page_size.div_ceil(KEYS);
        let halves = memory::zeroed(blocks * block_len(heads.dim) * size_of::<f16>());
        Self { halves, heads, count, page_size }
    }

    /// Stores the keys and values of all heads of each token, at a position of a page table.
    pub fn write<'a>(
        &mut self,
        places: impl Iterator<Item = (&'a [u32], usize)>,
        tokens: impl Iterator<Item = (&'a [f32], &'a [f32])>,
    ) {
        let dim = self.heads.dim;
        let mut key = vec![f16::ZERO; dim];
        for ((table, position), (keys, values)) in places.zip(tokens) {
            for head in 0..self.heads.key_value {
                let (block, slot) = self.locate(table, position, head);
                let block = &mut cast_slice_mut::<_, f16>(&mut self.halves)[block];
                let (block_keys, block_values) = block.split_at_mut(dim * KEYS);
                key.convert_from_f32_slice(&keys[head * dim..][..dim]);
                block_keys.chunks_exact_mut(KEYS).zip(&key).for_each(|(row, &element)| row[slot] = element);
                let value = &mut block_values[slot * dim.next_multiple_of(LANES)..][..dim];
                value.convert_from_f32_slice(&values[head * dim..][..dim]);
            }
        }
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        let bytes = self.heads.key_value
            * self.page_size.div_ceil(KEYS)
            * block_len(self.heads.dim)
            * size_of::<f16>();
        self.halves.copy_within(from * bytes..(from + 1) * bytes, to * bytes);
    }

    /// The block that holds `position`.
    pub fn block(&self, table: &[u32], position: usize, head: usize) -> Block<'_> {
        let (block, slot) = self.locate(table, position, head);
        let (keys, values) = cast_slice::<_, u16>(&self.halves)[block].split_at(self.heads.dim * KEYS);
        let first = position - slot;
        let len = KEYS.min(self.page_size - first % self.page_size);
        Block { positions: first..first + len, keys: cast_slice(keys), values: cast_slice(values) }
    }

    /// The elements of a position's block, and its slot there.
    fn locate(&self, table: &[u32], position: usize, head: usize) -> (Range<usize>, usize) {
        let (page, offset) = (table.get(position / self.page_size), position % self.page_size);
        let Some(page) = page.map(|&page| page as usize).filter(|&page| page < self.count) else {
            panic!("position {position} has page {page:?}, in a cache of {} pages", self.count);
        };
        let block = (page * self.heads.key_value + head) * self.page_size.div_ceil(KEYS) + offset / KEYS;
        let len = block_len(self.heads.dim);
        (block * len..(block + 1) * len, offset % KEYS)
    }
}

fn block_len(dim: usize) -> usize {
    KEYS * (dim + dim.next_multiple_of(LANES))
}

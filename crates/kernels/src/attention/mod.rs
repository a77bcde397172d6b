//! Causal grouped-query attention over a paged f16 cache, with rotary positions.
//!
//! A page holds, for each head, keys as `[dim / 8][slot][8]` and values as `[slot / 8][dim][8]`. Either
//! way a chunk runs along the dimension that its product sums over, and neighbouring lanes read
//! neighbouring chunks. Heads are padded with zeros to a multiple of 32 values.

mod decode;
mod merge;
mod prefill;
mod rotate;

use std::f64::consts::TAU;

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, slice, units};

/// Tokens in a page.
pub const PAGE: usize = 32;
/// The score of a key that a query may not see, and the lower one from which a running maximum starts.
const HIDDEN: f32 = -3e38;
const LOWEST: f32 = -1e30;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    /// Even, and at most `MAX_DIM`.
    pub dim: usize,
}

impl Heads {
    pub const MAX_DIM: usize = 256;

    fn group(self) -> usize {
        self.query / self.key_value
    }

    fn padded_dim(self) -> usize {
        self.dim.next_multiple_of(32)
    }

    /// The length of a token's joined queries, keys and values.
    fn joined_width(self) -> usize {
        (self.query + 2 * self.key_value) * self.dim
    }

    /// One head's keys, or its values, in one page.
    fn page_chunks(self) -> usize {
        PAGE * self.padded_dim() / 8
    }

    /// The card's memory for one page of one layer.
    pub fn page_bytes(self) -> usize {
        2 * self.key_value * self.page_chunks() * 16
    }
}

/// The sequences of a step.
#[derive(Clone)]
pub struct Batch {
    /// Words. For each sequence: its first row, its number of rows, the position of the first, and the
    /// index in this buffer of its list of pages.
    table: Handle,
    sequences: usize,
    tokens: usize,
    /// The most rows in one sequence.
    longest: usize,
}

impl Batch {
    /// # Safety
    /// Whenever a kernel runs with this batch, `table` must agree with the three counts, and list for
    /// each sequence enough pages, all within the cache.
    pub unsafe fn new(table: Handle, sequences: usize, tokens: usize, longest: usize) -> Self {
        Self { table, sequences, tokens, longest }
    }

    fn argument(&self) -> BufferArg {
        slice::<u32>(&self.table, 4 * self.sequences)
    }
}

/// One sequence's entry in the table.
#[derive(CubeType)]
struct Span {
    first_row: usize,
    tokens: usize,
    start: usize,
    pages_at: usize,
}

#[cube]
impl Span {
    fn read(table: &[u32], sequence: u32) -> Span {
        let at = 4 * sequence as usize;
        Span {
            first_row: table[at] as usize,
            tokens: table[at + 1] as usize,
            start: table[at + 2] as usize,
            pages_at: table[at + 3] as usize,
        }
    }

    /// The first chunk of `head` in the sequence's page number `page`.
    fn page_start(&self, table: &[u32], page: usize, head: usize, #[comptime] heads: Heads) -> usize {
        (table[self.pages_at + page] as usize * heads.key_value + head) * comptime!(heads.page_chunks())
    }
}

/// The first key that the query at `position` sees.
#[cube]
fn first_visible(position: usize, window: u32) -> usize {
    (position + 1).max(window as usize) - window as usize
}

/// One layer's keys and values.
pub struct Cache {
    gpu: Gpu,
    heads: Heads,
    keys: Handle,
    values: Handle,
    /// In each of the two.
    chunks: usize,
    /// For each pair of a head, the angle of one position in 2⁻³² turns. Integers wrap at a whole turn,
    /// so the angle is as exact at position 100,000 as at 1.
    turns: Handle,
    /// Queries are multiplied by it, so that softmax can use powers of two.
    scale: f32,
    window: u32,
}

impl Cache {
    /// `frequencies` are in radians. A query sees `window` keys, its own among them.
    pub fn new(
        gpu: &Gpu,
        heads: Heads,
        pages: usize,
        frequencies: &[f64],
        scale: f32,
        window: Option<usize>,
    ) -> Self {
        assert!(heads.dim <= Heads::MAX_DIM && heads.dim == 2 * frequencies.len());
        assert!(heads.query.is_multiple_of(heads.key_value) && pages <= Self::max_pages(gpu, heads));
        let chunks = pages * heads.key_value * heads.page_chunks();
        let turn = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2f64.powi(32)).round() as u64 as u32;
        let turns: Vec<u32> = frequencies.iter().map(turn).collect();
        let cache = Self {
            gpu: gpu.clone(),
            heads,
            keys: gpu.client.empty(chunks * 16),
            values: gpu.client.empty(chunks * 16),
            chunks,
            turns: gpu.client.create_from_slice(bytemuck::cast_slice(&turns)),
            scale: scale * std::f32::consts::LOG2_E,
            window: window.map_or(u32::MAX, |window| window.min(u32::MAX as usize) as u32),
        };
        cache.clear();
        cache
    }

    /// The most pages that one allocation, and a 32-bit index, can hold.
    pub fn max_pages(gpu: &Gpu, heads: Heads) -> usize {
        gpu.allocation_limit().min(u32::MAX as usize) / (heads.page_bytes() / 2)
    }

    /// Hidden values are multiplied by zero, not skipped: so the cache must hold nothing but finite ones.
    pub fn clear(&self) {
        const UNITS: usize = 256;
        for buffer in [&self.keys, &self.values] {
            let grid = cubes(self.chunks.div_ceil(UNITS).min(4096), 1, 1);
            let chunks = slice::<u32>(buffer, 4 * self.chunks);
            // SAFETY: writes stop at `self.chunks`.
            unsafe {
                zero::launch_unchecked(&self.gpu.client, grid, units(UNITS), chunks, self.chunks as u32)
            };
        }
    }

    /// Stores the batch's keys and values and attends. A row of `joined` is a token's queries, keys and
    /// values, not yet rotated.
    pub fn attend(&self, joined: &Handle, batch: &Batch) -> Handle {
        let out = self.gpu.floats(batch.tokens * self.heads.query * self.heads.dim);
        if batch.longest == 1 {
            decode::launch(self, joined, batch, &out);
        } else {
            prefill::launch(self, &rotate::launch(self, joined, batch), batch, &out);
        }
        out
    }

    fn as_chunks(&self) -> [BufferArg; 2] {
        [&self.keys, &self.values].map(|buffer| slice::<u32>(buffer, 4 * self.chunks))
    }

    fn as_halves(&self) -> [BufferArg; 2] {
        [&self.keys, &self.values].map(|buffer| slice::<f16>(buffer, 8 * self.chunks))
    }
}

#[cube(launch_unchecked)]
fn zero(chunks: &mut [Chunk], count: u32) {
    for at in range_stepped(ABSOLUTE_POS_X, count, CUBE_COUNT_X * CUBE_DIM_X) {
        chunks[at as usize] = Chunk::new(0u32);
    }
}

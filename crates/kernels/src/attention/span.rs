//! The sequences of a step, and where their keys lie.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Heads, PAGE, Pattern};
use crate::gpu::slice;

pub const SPAN_WORDS: usize = 8;
/// In place of a page to copy.
pub const NO_FORK: u32 = u32::MAX;

#[derive(Clone)]
pub struct Batch {
    /// Words. For each sequence, the fields of a `Span`; then the lists of pages.
    table: Handle,
    pub(super) sequences: usize,
    pub(super) tokens: usize,
    /// The most rows in one sequence.
    pub(super) longest: usize,
}

impl Batch {
    /// # Safety
    /// Whenever a kernel runs with this batch, `table` must agree with the three counts, and give each
    /// sequence enough pages, a ring and a source, all within the cache.
    pub unsafe fn new(table: Handle, sequences: usize, tokens: usize, longest: usize) -> Self {
        Self { table, sequences, tokens, longest }
    }

    pub(super) fn argument(&self) -> BufferArg {
        slice::<u32>(&self.table, SPAN_WORDS * self.sequences)
    }
}

/// One sequence's entry in the table.
#[derive(CubeType)]
pub struct Span {
    pub first_row: usize,
    pub tokens: usize,
    /// The position of the first.
    pub start: usize,
    /// The index in the table of its list of pages.
    pages_at: usize,
    ring: usize,
    /// Which list of rotary frequencies it takes: 1 for a long sequence.
    pub frequencies: usize,
    /// The slot of the sequence that cross-attention reads.
    source: usize,
    /// A page to copy into the one that holds `start`.
    pub fork: u32,
}

#[cube]
impl Span {
    pub fn read(table: &[u32], sequence: u32) -> Span {
        let at = SPAN_WORDS * sequence as usize;
        Span {
            first_row: table[at] as usize,
            tokens: table[at + 1] as usize,
            start: table[at + 2] as usize,
            pages_at: table[at + 3] as usize,
            ring: table[at + 4] as usize,
            frequencies: table[at + 5] as usize,
            source: table[at + 6] as usize,
            fork: table[at + 7],
        }
    }

    /// The first chunk of `head` in the sequence's page number `page`.
    pub(super) fn page_start(
        &self,
        table: &[u32],
        page: usize,
        head: usize,
        #[comptime] heads: Heads,
        #[comptime] pattern: Pattern,
    ) -> usize {
        let page = if comptime!(pattern.source > 0) {
            self.source * comptime!(pattern.source.div_ceil(PAGE)) + page
        } else if comptime!(pattern.ring > 0) {
            self.ring * pattern.ring + page % pattern.ring
        } else {
            table[self.pages_at + page] as usize
        };
        (page * heads.key_value + head) * comptime!(heads.page_chunks())
    }

    /// The last key that the span's token number `token` sees.
    pub(super) fn last_visible(&self, token: usize, #[comptime] pattern: Pattern) -> usize {
        if comptime!(pattern.is_causal) { self.start + token } else { self.last_key(pattern) }
    }

    pub(super) fn last_key(&self, #[comptime] pattern: Pattern) -> usize {
        if comptime!(pattern.source > 0) {
            comptime!(pattern.source - 1).runtime()
        } else {
            self.start + self.tokens - 1
        }
    }

    /// The keys that were in the cache before this step.
    pub(super) fn cached(&self, #[comptime] pattern: Pattern) -> usize {
        if comptime!(pattern.source > 0) { comptime!(pattern.source).runtime() } else { self.start }
    }
}

/// The first key that the query at `position` sees.
#[cube]
pub fn first_visible(position: usize, window: u32) -> usize {
    (position + 1).max(window as usize) - window as usize
}

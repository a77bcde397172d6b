//! One step's work.

use crate::{Id, PAGE, Sampling};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Known(u32),
    /// Whatever the step before draws for its span of this number.
    Drawn(usize),
}

/// A sequence's new tokens.
#[derive(Clone, Debug)]
pub struct Span {
    /// The position of the first.
    pub start: usize,
    pub tokens: Vec<Token>,
    /// Every page of the sequence, up to the one that holds its last new token.
    pub pages: Vec<u32>,
    /// Its ring, in layers that keep only their window. Without one, it must end within a page.
    pub ring: Option<u32>,
    /// Whether the sequence takes LongRoPE's long frequencies.
    pub is_long: bool,
    /// The slot of the other sequence that cross-attention reads.
    pub source: u32,
    /// A page to copy, before the step, into the one that holds `start`.
    pub fork: Option<u32>,
    pub sampling: Sampling,
    /// The sequence that waits for the token drawn after these. A chunk inside a prompt has none.
    pub draws_for: Option<Id>,
}

impl Span {
    /// A span that only fills a row, and writes to `scratch_page`.
    pub fn filler(scratch_page: u32) -> Self {
        let (tokens, pages) = (vec![Token::Known(0)], vec![scratch_page]);
        Self {
            start: 0,
            tokens,
            pages,
            ring: None,
            is_long: false,
            source: 0,
            fork: None,
            sampling: Sampling::GREEDY,
            draws_for: None,
        }
    }

    /// The `tokens` from `start` on, of a sequence that has the cache to itself.
    pub fn alone(start: usize, tokens: &[u32]) -> Self {
        let pages = (0..(start + tokens.len()).div_ceil(PAGE) as u32).collect();
        let tokens = tokens.iter().copied().map(Token::Known).collect();
        Self { start, tokens, pages, ring: Some(0), ..Self::filler(0) }
    }

    /// The position after the last new token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// Where `position` lies in a cache of pages laid end to end.
    pub fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE] as usize * PAGE + position % PAGE
    }
}

/// Spans, whose tokens are the step's rows in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub spans: Vec<Span>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// Whether each sequence has just one new token.
    pub fn is_decode(&self) -> bool {
        self.rows() == self.spans.len()
    }
}

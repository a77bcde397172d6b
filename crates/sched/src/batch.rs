//! One step's work.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Grid, PAGE, SamplingParams, grid};

/// Names a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Token {
    Known(u32),
    /// Whatever the step before samples for its output of this number.
    Sampled(usize),
}

/// A row that stands at a position of a sequence in place of a token's embedding, as a patch of an image does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Embedded {
    pub position: usize,
    pub row: Arc<[f32]>,
}

/// Where the other sequence lies, which a decoder's cross-attention reads: in a run of pages of their own kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub first_page: u32,
    /// In tokens, at least one.
    pub length: u32,
}

impl Source {
    /// For a span that reads none.
    pub const UNUSED: Self = Self { first_page: 0, length: 1 };

    pub fn pages(self) -> Range<u32> {
        self.first_page..self.first_page + self.length.div_ceil(PAGE as u32)
    }
}

/// What a span runs through.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Pass {
    Model,
    /// An encoder, which leaves its output at the span's source.
    Encoder,
    /// A head, which goes on from this state. Its token is the one after its position, and it guesses the next.
    Chain(Arc<[f32]>),
    /// A head that guesses each row's own token.
    Block,
}

/// A sequence's new tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// The position of the first.
    pub start: usize,
    pub tokens: Vec<Token>,
    /// Those among them that are no tokens.
    pub embedded: Vec<Embedded>,
    /// Each token's position along three axes, in a sequence that has a grid. Otherwise none.
    pub places: Vec<[u32; 3]>,
    /// Where the grid begins that it ends with, if it does.
    pub last_grid: Option<usize>,
    /// Every page of the sequence, up to the one that holds its last new token.
    pub pages: Vec<u32>,
    /// The same, in layers that keep only a window. `None` for a sequence that has them all to itself, in turn.
    pub window: Option<Vec<Option<u32>>>,
    /// In layers whose state has a fixed size. Without any, it starts from zeros and its state is thrown away.
    pub slots: Option<Slots>,
    /// Whether the sequence takes LongRoPE's long frequencies.
    pub is_long: bool,
    pub source: Source,
    /// A page to copy, before the step, into the one that holds `start`.
    pub fork: Option<u32>,
    /// See [`Scope`](crate::Scope).
    pub adapter: u32,
    pub sampling: SamplingParams,
    pub sequence: Option<Id>,
    /// After how many of its last tokens one is to be sampled: none inside a prompt, and more than one with guesses.
    pub samples: usize,
    /// Within a prompt, the token after these.
    pub next: u32,
    /// Whether it has guesses, or runs again what wrong ones have undone.
    pub is_speculative: bool,
    pub pass: Pass,
}

/// A span reads one slot and writes another, so that the older state is still there to go back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    /// `None` at the start of a sequence, where the state is zeros.
    pub from: Option<u32>,
    pub to: u32,
}

impl Span {
    /// A span that only fills a row, and writes to `scratch_page`.
    pub fn filler(scratch_page: u32) -> Self {
        Self { window: Some(vec![None]), ..Self::of(vec![Token::Known(0)], vec![scratch_page]) }
    }

    /// From the start of a sequence that has no other state than its `pages`.
    pub fn of(tokens: Vec<Token>, pages: Vec<u32>) -> Self {
        Self {
            start: 0,
            tokens,
            embedded: Vec::new(),
            places: Vec::new(),
            last_grid: None,
            pages,
            window: None,
            slots: None,
            is_long: false,
            source: Source::UNUSED,
            fork: None,
            adapter: 0,
            sampling: SamplingParams::GREEDY,
            sequence: None,
            samples: 0,
            next: 0,
            is_speculative: false,
            pass: Pass::Model,
        }
    }

    /// The `tokens` from `start` on, of a sequence that has the cache to itself.
    pub fn alone(start: usize, tokens: &[u32]) -> Self {
        let pages = (0..(start + tokens.len()).div_ceil(PAGE) as u32).collect();
        let tokens = tokens.iter().copied().map(Token::Known).collect();
        Self { start, ..Self::of(tokens, pages) }
    }

    /// All of a source, on its way through the encoder.
    pub fn encoding(first_page: u32, tokens: &[u32]) -> Self {
        let source = Source { first_page, length: tokens.len() as u32 };
        Self { source, pages: source.pages().collect(), pass: Pass::Encoder, ..Self::alone(0, tokens) }
    }

    /// `tokens` in spans of `rows`, one for each step, of a sequence that has the cache to itself.
    pub fn chunks(tokens: &[u32], rows: usize, is_long: bool) -> impl Iterator<Item = Self> {
        (0..).zip(tokens.chunks(rows)).map(move |(index, chunk)| {
            let slots = Slots { from: (index > 0).then_some((index + 1) % 2), to: index % 2 };
            Self { is_long, slots: Some(slots), ..Self::alone(index as usize * rows, chunk) }
        })
    }

    /// Takes its own from a sequence's `embedded` rows, which are in order.
    pub fn with_embedded(mut self, embedded: &[Embedded]) -> Self {
        let [first, end] =
            [self.start, self.end()].map(|edge| embedded.partition_point(|row| row.position < edge));
        self.embedded = embedded[first..end].into();
        self.embedded.iter().for_each(|row| self.tokens[row.position - self.start] = Token::Known(0));
        self
    }

    /// Takes its places from a sequence's `grids`, which are in order.
    pub fn with_grids(mut self, grids: &[Grid]) -> Self {
        if !grids.is_empty() {
            self.places = (self.start..self.end()).map(|position| grid::place(grids, position)).collect();
            self.last_grid =
                grids.iter().find(|grid| grid.positions().end == self.end()).map(|grid| grid.start);
        }
        self
    }

    /// The position of its token number `token`, along each axis of a rotation.
    pub fn place(&self, token: usize) -> [u32; 3] {
        self.places.get(token).copied().unwrap_or([(self.start + token) as u32; 3])
    }

    /// The position after the last new token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// How many of its last rows get logits.
    pub fn outputs(&self) -> usize {
        self.samples.max(1)
    }

    /// Those of the tokens that its outputs stand for.
    pub fn sampled_positions(&self) -> Range<usize> {
        let end = match self.pass {
            Pass::Block => self.end(),
            Pass::Model | Pass::Encoder => self.end() + 1,
            Pass::Chain(_) => self.end() + 2,
        };
        end - self.outputs()..end
    }

    /// Where `position` lies in a cache of pages laid end to end.
    pub fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE] as usize * PAGE + position % PAGE
    }
}

/// Spans, whose tokens are the step's rows in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub spans: Vec<Span>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    pub fn outputs(&self) -> usize {
        self.spans.iter().map(Span::outputs).sum()
    }

    /// The token after each row. Here [`Token::Sampled`] is what this step samples.
    pub fn next_tokens(&self) -> Vec<Token> {
        let (mut next, mut output) = (Vec::new(), 0);
        for span in &self.spans {
            let known =
                span.tokens[1..].iter().map(|&token| if let Token::Known(id) = token { id } else { 0 });
            next.extend(known.chain([span.next]).take(span.tokens.len() - span.samples).map(Token::Known));
            next.extend((output..output + span.samples).map(Token::Sampled));
            output += span.outputs();
        }
        next
    }

    /// Whether it holds only chunks from within prompts, so that nobody reads its logits.
    pub fn is_within_prompts(&self) -> bool {
        let is_within = |span: &Span| span.sequence.is_some() && span.samples == 0;
        !self.spans.is_empty() && self.spans.iter().all(is_within)
    }

    pub fn has_embedded(&self) -> bool {
        self.spans.iter().any(|span| !span.embedded.is_empty())
    }

    /// Whether each sequence has just one new token.
    pub fn is_decode(&self) -> bool {
        self.spans.iter().all(|span| span.tokens.len() == 1)
    }
}

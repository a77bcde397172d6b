//! Batching: which tokens of which sequences make the next step.

use crate::pages::{Held, PAGE, Pages, Prefix};
use crate::{Batch, Sampling, Span, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u64);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pages: usize,
    /// In one step.
    pub rows: usize,
    pub sequences: usize,
    /// The shortest window among the layers that keep rings.
    pub ring_window: Option<usize>,
    /// LongRoPE: a sequence that grows longer is rotated otherwise throughout, and so prefilled again.
    pub short_length: Option<usize>,
}

impl Limits {
    pub fn is_long(&self, length: usize) -> bool {
        self.short_length.is_some_and(|short| length > short)
    }
}

struct Sequence {
    id: Id,
    tokens: Vec<u32>,
    /// Tokens that planned steps will draw, and which have yet to come back.
    awaited: usize,
    /// The span that draws the latest of them.
    span: usize,
    /// Tokens that are in the cache once the planned steps have run.
    cached: usize,
    held: Held,
    /// The length at which nothing more is drawn.
    end: usize,
    sampling: Sampling,
}

impl Sequence {
    fn length(&self) -> usize {
        self.tokens.len() + self.awaited
    }
}

/// First come, first served. When pages run out, the youngest sequence gives up its own, and is
/// prefilled again later.
pub struct Scheduler {
    limits: Limits,
    pages: Pages,
    /// Oldest first.
    sequences: Vec<Sequence>,
    next_id: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { limits, pages: Pages::new(limits), sequences: Vec::new(), next_id: 0 }
    }

    /// Adds a sequence that draws up to `max_tokens`. Also gives how much of its prompt was in the cache.
    /// The prompt must not be empty, and the sequence must fit the cache on its own.
    pub fn submit(&mut self, prompt: &[u32], max_tokens: usize, sampling: Sampling) -> (Id, usize) {
        let end = prompt.len() + max_tokens;
        assert!(!prompt.is_empty() && end - 1 <= self.limits.pages * PAGE, "the sequence can never run");
        let id = Id(self.next_id);
        self.next_id += 1;
        // The last token always runs: its logits are not cached.
        let Prefix { tokens: reused, held } =
            self.pages.reuse(&prompt[..prompt.len() - 1], self.limits.is_long(prompt.len()));
        let (tokens, cached) = (prompt.to_vec(), reused.len());
        self.sequences.push(Sequence { id, tokens, awaited: 0, span: 0, cached, held, end, sampling });
        (id, cached)
    }

    /// The next step, if there is work. It may be planned while the step before it is still running,
    /// but every earlier step's tokens must have been accepted.
    pub fn plan(&mut self) -> Option<Batch> {
        let mut batch = Batch::default();
        let mut rows = self.limits.rows;
        for index in 0..self.sequences.len() {
            let sequence = &mut self.sequences[index];
            if sequence.length() == sequence.end {
                continue;
            }
            if self.limits.is_long(sequence.length()) && !sequence.held.is_long {
                self.pages.release(&mut sequence.held);
                (sequence.cached, sequence.held.is_long) = (0, true);
            }
            let end = sequence.length().min(sequence.cached + rows);
            if rows == 0 || batch.spans.len() == self.limits.sequences || !self.reserve(index, end) {
                break;
            }
            let span = self.advance(index, end, batch.spans.len());
            rows -= span.tokens.len();
            batch.spans.push(span);
        }
        (!batch.spans.is_empty()).then_some(batch)
    }

    /// Gives a sequence pages for `length` tokens, from younger sequences if need be.
    fn reserve(&mut self, index: usize, length: usize) -> bool {
        while !self.pages.grow(&mut self.sequences[index].held, length) {
            let mut younger = self.sequences[index + 1..].iter_mut();
            let Some(youngest) = younger.rfind(|sequence| !sequence.held.is_empty()) else { return false };
            self.pages.release(&mut youngest.held);
            youngest.cached = 0;
        }
        true
    }

    fn advance(&mut self, index: usize, end: usize, span: usize) -> Span {
        let sequence = &mut self.sequences[index];
        let start = std::mem::replace(&mut sequence.cached, end);
        let token =
            |at| sequence.tokens.get(at).map_or(Token::Drawn(sequence.span), |&known| Token::Known(known));
        let tokens = (start..end).map(token).collect();
        let draws = end == sequence.length();
        if draws {
            sequence.awaited += 1;
            sequence.span = span;
        }
        let (pages, Held { ring, is_long, .. }) =
            (sequence.held.pages[..end.div_ceil(PAGE)].to_vec(), &sequence.held);
        Span {
            source: 0,
            fork: None,
            start,
            tokens,
            pages,
            ring: *ring,
            is_long: *is_long,
            sampling: sequence.sampling,
            draws_for: draws.then_some(sequence.id),
        }
    }

    /// False once the sequence is finished, though a step that was planned before may still draw for it.
    pub fn is_running(&self, id: Id) -> bool {
        self.sequences.iter().any(|sequence| sequence.id == id)
    }

    /// Takes a drawn token.
    pub fn accept(&mut self, id: Id, token: u32) {
        if let Some(sequence) = self.sequences.iter_mut().find(|sequence| sequence.id == id) {
            sequence.tokens.push(token);
            sequence.awaited -= 1;
        }
    }

    /// Ends a sequence. Its pages stay in the cache until others need them.
    pub fn finish(&mut self, id: Id) {
        for Sequence { mut tokens, cached, held, .. } in
            self.sequences.extract_if(.., |sequence| sequence.id == id)
        {
            tokens.truncate(cached);
            self.pages.keep(Prefix { tokens, held });
        }
    }

    /// Stops what has finished from being reused.
    pub fn forget_prefixes(&mut self) {
        self.pages.forget_prefixes();
    }
}

#[cfg(test)]
mod tests;

//! Batching: which tokens of which sequences make the next step.

use crate::pages::{Held, PAGE, Pages, Prefix, common_length};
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
    /// Those that were there when it first ran.
    reused: Option<usize>,
    /// Whether the host chooses its tokens, so that it cannot run on one that the card has drawn.
    is_steered: bool,
    /// The length at which nothing more is drawn.
    end: usize,
    sampling: Sampling,
}

impl Sequence {
    fn length(&self) -> usize {
        self.tokens.len() + self.awaited
    }

    fn known_and_cached(&self) -> &[u32] {
        &self.tokens[..self.cached.min(self.tokens.len())]
    }

    /// Leaves its pages to the cache of prefixes.
    fn give_up(&mut self, pages: &mut Pages) {
        pages.keep(Prefix { tokens: self.known_and_cached().into(), held: std::mem::take(&mut self.held) });
        self.cached = 0;
    }
}

/// What the scheduler holds at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Census {
    pub running: usize,
    pub waiting: usize,
    pub free_pages: usize,
    pub cached_pages: usize,
    pub used_pages: usize,
    /// Since the start.
    pub preemptions: u64,
}

/// First come, first served. When pages run out, the youngest sequence gives up its own, and later
/// prefills again those that were taken.
pub struct Scheduler {
    limits: Limits,
    pages: Pages,
    /// Oldest first.
    sequences: Vec<Sequence>,
    next_id: u64,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { limits, pages: Pages::new(limits), sequences: Vec::new(), next_id: 0, preemptions: 0 }
    }

    /// Adds a sequence that draws up to `max_tokens`. If it `is_steered`, the caller may accept another
    /// token than the one drawn.
    /// The prompt must not be empty, and the sequence must fit the cache on its own.
    pub fn submit(&mut self, prompt: &[u32], max_tokens: usize, sampling: Sampling, is_steered: bool) -> Id {
        let end = prompt.len() + max_tokens;
        assert!(!prompt.is_empty() && end - 1 <= self.limits.pages * PAGE, "the sequence can never run");
        let id = Id(self.next_id);
        self.next_id += 1;
        let (tokens, held) = (prompt.to_vec(), Held::default());
        self.sequences.push(Sequence {
            id,
            tokens,
            awaited: 0,
            span: 0,
            cached: 0,
            held,
            reused: None,
            is_steered,
            end,
            sampling,
        });
        id
    }

    /// The next step, if there is work. It may be planned while the step before it is still running,
    /// but every earlier step's tokens must have been accepted.
    pub fn plan(&mut self) -> Option<Batch> {
        let (mut batch, mut rows) = (Batch::default(), self.limits.rows);
        // Each sequence in the batch, with where its span starts.
        let mut planned = Vec::new();
        for index in 0..self.sequences.len().min(self.limits.sequences) {
            let sequence = &mut self.sequences[index];
            if sequence.length() == sequence.end || (sequence.is_steered && sequence.awaited > 0) {
                continue;
            }
            if rows == 0 {
                break;
            }
            if self.limits.is_long(sequence.length()) && !sequence.held.is_long {
                self.pages.release(&mut sequence.held);
                sequence.cached = 0;
            }
            if sequence.held.is_empty() && !self.admit(index, &planned) {
                break;
            }
            let sequence = &self.sequences[index];
            let end = sequence.length().min(sequence.cached + rows);
            if !self.reserve(index, end) {
                break;
            }
            let span = self.advance(index, end, batch.spans.len());
            rows -= span.tokens.len();
            planned.push((index, span.start));
            batch.spans.push(span);
        }
        (!batch.spans.is_empty()).then_some(batch)
    }

    /// Gives a sequence what the cache has of its tokens, unless the `planned` spans are about to add to that.
    fn admit(&mut self, index: usize, planned: &[(usize, usize)]) -> bool {
        let sequence = &self.sequences[index];
        // The last token always runs: its logits are not cached.
        let tokens = &sequence.tokens[..sequence.length() - 1];
        let adds_a_page = |&(other, start): &(usize, usize)| {
            common_length(&self.sequences[other].tokens, tokens) / PAGE > start / PAGE
        };
        if planned.iter().any(adds_a_page) {
            return false;
        }
        let running = self.sequences.iter().map(|other| (other.known_and_cached(), &other.held));
        let (held, cached) = self.pages.reuse(tokens, self.limits.is_long(sequence.length()), running);
        let sequence = &mut self.sequences[index];
        (sequence.held, sequence.cached) = (held, cached);
        true
    }

    /// Gives a sequence pages for `length` tokens, from younger sequences if need be.
    fn reserve(&mut self, index: usize, length: usize) -> bool {
        while !self.pages.grow(&mut self.sequences[index].held, length) {
            let mut younger = self.sequences[index + 1..].iter_mut();
            let Some(youngest) = younger.rfind(|sequence| !sequence.held.is_empty()) else { return false };
            youngest.give_up(&mut self.pages);
            self.preemptions += 1;
        }
        true
    }

    fn advance(&mut self, index: usize, end: usize, span: usize) -> Span {
        let sequence = &mut self.sequences[index];
        let start = std::mem::replace(&mut sequence.cached, end);
        sequence.reused.get_or_insert(start);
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

    /// How much of a sequence's prompt was in the cache. `None` before it runs and once it is finished, though
    /// a step that was planned before may still draw for it.
    pub fn reused(&self, id: Id) -> Option<usize> {
        self.sequences.iter().find(|sequence| sequence.id == id)?.reused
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
        for mut sequence in self.sequences.extract_if(.., |sequence| sequence.id == id) {
            sequence.give_up(&mut self.pages);
        }
    }

    /// Forgets all that is in the cache, and the steps whose tokens have not been accepted. The sequences go on, by
    /// prefilling again.
    pub fn forget_cache(&mut self) {
        self.pages = Pages::new(self.limits);
        for sequence in &mut self.sequences {
            (sequence.held, sequence.cached, sequence.awaited) = (Held::default(), 0, 0);
        }
    }

    /// Stops what has finished from being reused beyond `length` tokens.
    pub fn cut_prefixes(&mut self, length: usize) {
        self.pages.cut_prefixes(length);
    }

    pub fn census(&self) -> Census {
        let (free_pages, cached_pages) = self.pages.free_and_cached();
        let running = self.sequences.iter().filter(|sequence| !sequence.held.is_empty()).count();
        Census {
            running,
            waiting: self.sequences.len() - running,
            free_pages,
            cached_pages,
            used_pages: self.limits.pages - free_pages - cached_pages,
            preemptions: self.preemptions,
        }
    }
}

#[cfg(test)]
mod tests;

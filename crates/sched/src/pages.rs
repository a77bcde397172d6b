//! The pages of the KV cache: free, or kept from finished sequences in case another begins alike.
//!
//! A layer with a short window does not use them. It gives each sequence a ring, long enough for the window
//! and one step, in which new tokens overwrite the oldest.

use std::collections::VecDeque;

use crate::Limits;

/// Tokens in a page.
pub const PAGE: usize = 32;

/// One sequence's share of the cache.
#[derive(Default)]
pub struct Held {
    pub pages: Vec<u32>,
    pub ring: Option<u32>,
    /// The furthest that the ring has been written.
    written: usize,
    /// Whether its keys were rotated as a long sequence's.
    pub is_long: bool,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.ring.is_none()
    }
}

/// Tokens whose keys and values are in the cache.
#[derive(Default)]
pub struct Prefix {
    pub tokens: Vec<u32>,
    pub held: Held,
}

pub struct Pages {
    limits: Limits,
    free: Vec<u32>,
    free_rings: Vec<u32>,
    /// Oldest first.
    kept: VecDeque<Prefix>,
}

impl Pages {
    pub fn new(limits: Limits) -> Self {
        let [free, free_rings] =
            [limits.pages, limits.sequences].map(|count| (0..count as u32).rev().collect());
        Self { limits, free, free_rings, kept: VecDeque::new() }
    }

    /// Makes room in `held` for `length` tokens, from the oldest kept prefixes if need be.
    pub fn grow(&mut self, held: &mut Held, length: usize) -> bool {
        while self.limits.ring_window.is_some() && held.ring.is_none() {
            held.ring = self.free_rings.pop();
            if held.ring.is_none() && !self.trim_oldest(usize::MAX) {
                return false;
            }
        }
        while held.pages.len() * PAGE < length {
            if self.free.is_empty() && !self.trim_oldest(1) {
                return false;
            }
            held.pages.extend(self.free.pop());
        }
        held.written = held.written.max(length);
        true
    }

    pub fn release(&mut self, held: &mut Held) {
        let Held { pages, ring, .. } = std::mem::take(held);
        self.free.extend(pages.into_iter().rev());
        self.free_rings.extend(ring);
    }

    pub fn keep(&mut self, mut prefix: Prefix) {
        let length = prefix.tokens.len();
        self.shorten(&mut prefix, length);
        if length > 0 {
            self.kept.push_back(prefix);
        }
    }

    /// Takes over the kept prefix that shares the most with `tokens`, cut to what it shares.
    pub fn reuse(&mut self, tokens: &[u32], is_long: bool) -> Prefix {
        let shared = |prefix: &Prefix| {
            let length = prefix.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
            if prefix.held.is_long == is_long && self.can_go_back(&prefix.held, length) { length } else { 0 }
        };
        let best = self.kept.iter().map(shared).enumerate().max_by_key(|&(_, length)| length);
        let Some((index, length @ 1..)) = best else { return Prefix::default() };
        let mut prefix = self.kept.remove(index).unwrap_or_default();
        self.shorten(&mut prefix, length);
        prefix
    }

    pub fn forget_prefixes(&mut self) {
        while self.trim_oldest(usize::MAX) {}
    }

    /// Whether the ring still holds the window that ends at `length`.
    fn can_go_back(&self, held: &Held, length: usize) -> bool {
        self.limits.ring_window.is_none_or(|window| held.written <= length.max(window) + self.limits.rows)
    }

    /// Frees the last `pages` of the oldest kept prefix, if there is one.
    fn trim_oldest(&mut self, pages: usize) -> bool {
        let Some(mut oldest) = self.kept.pop_front() else { return false };
        let length = oldest.held.pages.len().saturating_sub(pages) * PAGE;
        self.shorten(&mut oldest, length);
        if length > 0 {
            self.kept.push_front(oldest);
        }
        true
    }

    fn shorten(&mut self, prefix: &mut Prefix, length: usize) {
        prefix.tokens.truncate(length);
        self.free.extend(prefix.held.pages.drain(length.div_ceil(PAGE)..).rev());
        if length == 0 {
            self.release(&mut prefix.held);
        }
    }
}

//! The pages of the KV cache: free, in use, or kept from finished sequences in case another begins alike.
//!
//! Sequences that begin alike share their full pages. Nothing writes to a full page, so each page has at most
//! one writer.
//!
//! A layer with a short window does not use pages. It gives each sequence a ring, long enough for the window
//! and one step, in which new tokens overwrite the oldest. A ring cannot be shared, only taken over.

use std::collections::VecDeque;

use crate::Limits;

/// Tokens in a page.
pub const PAGE: usize = 32;
/// Each new sequence is compared with every kept prefix.
const MAX_KEPT: usize = 1024;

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
pub struct Prefix {
    pub tokens: Vec<u32>,
    pub held: Held,
}

pub struct Pages {
    limits: Limits,
    /// For each page, how many sequences and kept prefixes hold it.
    holders: Vec<u32>,
    free: Vec<u32>,
    free_rings: Vec<u32>,
    /// The least recently used first.
    kept: VecDeque<Prefix>,
}

pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Pages {
    pub fn new(limits: Limits) -> Self {
        let [free, free_rings] =
            [limits.pages, limits.sequences].map(|count| (0..count as u32).rev().collect());
        Self { limits, holders: vec![0; limits.pages], free, free_rings, kept: VecDeque::new() }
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
            if let Some(page) = self.free.pop() {
                self.holders[page as usize] = 1;
                held.pages.push(page);
            } else if !self.trim_oldest(1) {
                return false;
            }
        }
        held.written = held.written.max(length);
        true
    }

    pub fn release(&mut self, held: &mut Held) {
        self.shorten(held, 0);
    }

    pub fn keep(&mut self, mut prefix: Prefix) {
        self.shorten(&mut prefix.held, prefix.tokens.len());
        if !prefix.tokens.is_empty() {
            self.kept.push_back(prefix);
        }
        if self.kept.len() > MAX_KEPT {
            self.trim_oldest(usize::MAX);
        }
    }

    /// The longest start of `tokens` that is in the cache, and its length. `running` has the tokens that other
    /// sequences have there.
    pub fn reuse<'a>(
        &mut self,
        tokens: &[u32],
        is_long: bool,
        running: impl Iterator<Item = (&'a [u32], &'a Held)>,
    ) -> (Held, usize) {
        let alike =
            |own: &[u32], held: &Held| if held.is_long == is_long { common_length(own, tokens) } else { 0 };
        let mut shared = Vec::new();
        let mut offer = |held: &Held, length: usize| {
            if self.limits.ring_window.is_none() && length / PAGE > shared.len() {
                shared = held.pages[..length / PAGE].to_vec();
            }
        };
        running.for_each(|(own, held)| offer(held, alike(own, held)));
        let mut taken = (0, 0);
        for (index, prefix) in self.kept.iter().enumerate() {
            let length = alike(&prefix.tokens, &prefix.held);
            offer(&prefix.held, length);
            if length > 0 && self.is_worth_taking(prefix, length) {
                taken = taken.max((length, index));
            }
        }
        if let (length @ 1.., index) = taken
            && length >= shared.len() * PAGE
            && let Some(Prefix { mut held, .. }) = self.kept.remove(index)
        {
            self.shorten(&mut held, length);
            return (held, length);
        }
        shared.iter().for_each(|&page| self.holders[page as usize] += 1);
        let length = shared.len() * PAGE;
        (Held { pages: shared, is_long, ..Held::default() }, length)
    }

    /// Whether to go on writing `prefix` from `length`, which loses the rest of it.
    fn is_worth_taking(&self, prefix: &Prefix, length: usize) -> bool {
        let (held, lost) = (&prefix.held, prefix.tokens.len() - length);
        match self.limits.ring_window {
            // The ring must still hold the window that ends there.
            Some(window) => {
                held.written <= length.max(window) + self.limits.rows
                    && (lost <= length || self.free_rings.is_empty())
            }
            None => {
                let is_free_to_write =
                    length.is_multiple_of(PAGE) || self.holders[held.pages[length / PAGE] as usize] == 1;
                lost <= length % PAGE && is_free_to_write
            }
        }
    }

    /// Keeps no prefix beyond `length` tokens.
    pub fn cut_prefixes(&mut self, length: usize) {
        for mut prefix in std::mem::take(&mut self.kept) {
            prefix.tokens.truncate(length);
            self.keep(prefix);
        }
    }

    /// How many pages are free, and how many are held only by kept prefixes.
    pub fn free_and_cached(&self) -> (usize, usize) {
        let mut others = self.holders.clone();
        let mut is_last_holder = |page: &&u32| {
            others[**page as usize] -= 1;
            others[**page as usize] == 0
        };
        let pages = self.kept.iter().flat_map(|prefix| &prefix.held.pages);
        (self.free.len(), pages.filter(&mut is_last_holder).count())
    }

    /// Lets go of the last `pages` of the oldest kept prefix, if there is one.
    fn trim_oldest(&mut self, pages: usize) -> bool {
        let Some(mut oldest) = self.kept.pop_front() else { return false };
        let length = oldest.held.pages.len().saturating_sub(pages) * PAGE;
        oldest.tokens.truncate(length);
        self.shorten(&mut oldest.held, length);
        if length > 0 {
            self.kept.push_front(oldest);
        }
        true
    }

    fn shorten(&mut self, held: &mut Held, length: usize) {
        for page in held.pages.drain(length.div_ceil(PAGE)..).rev() {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
        if length == 0 {
            self.free_rings.extend(std::mem::take(held).ring);
        }
    }
}

//! The pages of the KV cache: free, or kept from finished sequences in case another begins alike.

use std::collections::VecDeque;

/// Tokens in a page.
pub const PAGE: usize = 32;

/// Tokens whose keys and values are in the cache.
#[derive(Default)]
pub struct Prefix {
    pub tokens: Vec<u32>,
    pub pages: Vec<u32>,
}

pub struct Pages {
    free: Vec<u32>,
    /// Oldest first.
    kept: VecDeque<Prefix>,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).rev().collect(), kept: VecDeque::new() }
    }

    /// A free page, or else the last one of the oldest kept prefix.
    pub fn take(&mut self) -> Option<u32> {
        if self.free.is_empty() {
            let mut oldest = self.kept.pop_front()?;
            let length = (oldest.pages.len() - 1) * PAGE;
            self.shorten(&mut oldest, length);
            if length > 0 {
                self.kept.push_front(oldest);
            }
        }
        self.free.pop()
    }

    pub fn release(&mut self, pages: &mut Vec<u32>) {
        self.free.extend(pages.drain(..).rev());
    }

    pub fn keep(&mut self, mut prefix: Prefix) {
        let length = prefix.tokens.len();
        self.shorten(&mut prefix, length);
        if length > 0 {
            self.kept.push_back(prefix);
        }
    }

    /// Takes over the kept prefix that shares the most with `tokens`, cut to what it shares.
    pub fn reuse(&mut self, tokens: &[u32]) -> Prefix {
        let shared = |prefix: &Prefix| prefix.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        let best = self.kept.iter().map(shared).enumerate().max_by_key(|&(_, length)| length);
        let Some((index, length @ 1..)) = best else { return Prefix::default() };
        let mut prefix = self.kept.remove(index).unwrap_or_default();
        self.shorten(&mut prefix, length);
        prefix
    }

    pub fn forget_prefixes(&mut self) {
        while let Some(mut prefix) = self.kept.pop_front() {
            self.release(&mut prefix.pages);
        }
    }

    fn shorten(&mut self, prefix: &mut Prefix, length: usize) {
        prefix.tokens.truncate(length);
        self.release(&mut prefix.pages.split_off(length.div_ceil(PAGE)));
    }
}

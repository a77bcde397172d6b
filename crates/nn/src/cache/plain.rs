//! The pages of the plain kernels.

use std::ops::Range;

use burn::tensor::Tensor;
use portfire_sched::PAGE;

/// Pages of `[slot, key heads then value heads, dim]`, each made when it is first written.
pub struct PlainCache {
    pages: Vec<Option<Tensor<3>>>,
}

impl PlainCache {
    pub fn new(pages: usize) -> Self {
        Self { pages: vec![None; pages] }
    }

    /// Stores the keys and values of the positions from `start` on.
    pub fn store(&mut self, start: usize, pages: &[u32], fresh: Tensor<3>) {
        let [tokens, heads, dim] = fresh.dims();
        for (index, &page) in pages[..(start + tokens).div_ceil(PAGE)].iter().enumerate().skip(start / PAGE) {
            let (from, to) = (start.max(index * PAGE), (start + tokens).min((index + 1) * PAGE));
            let page = &mut self.pages[page as usize];
            let old = page.take().unwrap_or_else(|| Tensor::zeros([PAGE, heads, dim], &fresh.device()));
            let rows = fresh.clone().narrow(0, from - start, to - from);
            *page = Some(old.slice_assign(from % PAGE..to - index * PAGE, rows));
        }
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        self.pages[to as usize] = self.pages[from as usize].clone();
    }

    pub fn read(&self, pages: &[u32], positions: Range<usize>) -> Tensor<3> {
        let pages = &pages[positions.start / PAGE..positions.end.div_ceil(PAGE)];
        let pages = pages.iter().filter_map(|&page| self.pages[page as usize].clone());
        Tensor::cat(pages.collect(), 0).narrow(0, positions.start % PAGE, positions.len())
    }
}

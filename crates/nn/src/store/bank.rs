//! The store's share of the card. One buffer has slots of one size, and a limit to its length, so there may be
//! several banks, each with its own layers and its own order of use.

use std::cell::Cell;

use cubecl::server::ServerError;
use portfire_kernels::{ExpertPool, Gpu, Lru};
use portfire_layout::ExpertForm;

use crate::{ExpertCounts, ExpertLayer, Offload, Placement};

pub struct Bank {
    pub layers: Vec<usize>,
    pub form: ExpertForm,
    /// In each layer.
    pub experts: usize,
    pub pool: ExpertPool,
    pub lru: Lru,
    /// The card's counts, when they were last read.
    seen: Cell<[u32; 2]>,
}

/// Beyond the fewest, every kind of layer gets the same share of its experts.
pub fn furnish(placement: &Placement, gpu: &Gpu, Offload { layers, room, .. }: &Offload) -> Vec<Bank> {
    let fewest = ExpertLayer::fewest_bytes(layers);
    let rest = layers.iter().map(|layer| layer.count * layer.bytes).sum::<usize>() - fewest;
    let spare = room.saturating_sub(fewest).min(rest);
    let mut banks = Vec::new();
    for kind in ExpertLayer::kinds(layers) {
        let ExpertLayer { form, count: experts, active, .. } = layers[kind[0]];
        let slots = active + (kind.len() * experts - active) * spare / rest.max(1);
        let most = ExpertPool::max_slots(gpu, form).min(Lru::MAX_SLOTS);
        let count = slots.div_ceil(most).min(kind.len());
        for first in 0..count {
            let layers: Vec<usize> = kind.iter().copied().skip(first).step_by(count).collect();
            let slots = (slots * layers.len() / kind.len()).clamp(1, most);
            let (pool, lru) =
                placement.resident(|| (ExpertPool::new(gpu, form, slots), Lru::new(gpu, slots, experts)));
            banks.push(Bank { layers, form, experts, pool, lru, seen: Cell::default() });
        }
    }
    banks
}

impl Bank {
    /// Since the last call.
    pub fn new_counts(&self, gpu: &Gpu) -> Result<ExpertCounts, ServerError> {
        let now = self.lru.counts(gpu)?;
        let before = self.seen.replace(now);
        let [hits, misses] = [0, 1].map(|index| u64::from(now[index].wrapping_sub(before[index])));
        Ok(ExpertCounts { hits, misses, missed_bytes: misses * self.form.bytes() as u64 })
    }
}

//! What the memory plan needs to know of experts, and what it decides for those that outgrow their card.

use std::ops::{Add, Sub};

use portfire_devices::Card;
use portfire_layout::ExpertForm;

/// What is done when a token needs an expert that is not on its card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misses {
    /// Whichever is measured to be sooner: one of the two, or both at once.
    #[default]
    Auto,
    /// Copy it to the card.
    Copy,
    /// Compute it on the CPU. Logits then vary in their rounding with what the card happens to hold.
    Cpu,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertLayer {
    pub block: Option<usize>,
    pub form: ExpertForm,
    pub count: usize,
    pub active: usize,
    /// One expert's, on its device.
    pub bytes: usize,
    /// Whether the device can address all of them at once.
    pub is_addressable: bool,
}

impl ExpertLayer {
    /// The least that a store for `layers` takes: a token's experts, for each kind of layer.
    pub fn fewest_bytes(layers: &[Self]) -> usize {
        Self::kinds(layers).iter().map(|kind| layers[kind[0]].active * layers[kind[0]].bytes).sum()
    }

    /// The layers whose experts can take each other's slots, by their indices.
    pub(crate) fn kinds(layers: &[Self]) -> Vec<Vec<usize>> {
        let key = |index: usize| (layers[index].form, layers[index].count);
        let mut kinds: Vec<Vec<usize>> = Vec::new();
        for index in 0..layers.len() {
            match kinds.iter_mut().find(|kind| key(kind[0]) == key(index)) {
                Some(kind) => kind.push(index),
                None => kinds.push(vec![index]),
            }
        }
        kinds
    }
}

/// One card's store of experts.
pub struct Offload {
    pub card: Card,
    pub layers: Vec<ExpertLayer>,
    /// Bytes of the card.
    pub room: usize,
    pub misses: Misses,
    /// How many copies of every expert host memory has room for.
    pub host_copies: usize,
}

/// Experts that steps needed, other than in long prompts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertCounts {
    pub hits: u64,
    pub misses: u64,
    pub missed_bytes: u64,
}

impl ExpertCounts {
    pub fn hit_rate(self) -> Option<f64> {
        (self.hits + self.misses > 0).then(|| self.hits as f64 / (self.hits + self.misses) as f64)
    }
}

impl Add for ExpertCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            hits: self.hits + other.hits,
            misses: self.misses + other.misses,
            missed_bytes: self.missed_bytes + other.missed_bytes,
        }
    }
}

impl Sub for ExpertCounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            hits: self.hits - other.hits,
            misses: self.misses - other.misses,
            missed_bytes: self.missed_bytes - other.missed_bytes,
        }
    }
}

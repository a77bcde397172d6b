//! Where a layer's experts wait in host memory, and how a miss is soonest served from there.

use std::sync::Arc;
use std::time::Instant;

use portfire_core::Result;
use portfire_cpu::{Experts, Pick, sparing};
use portfire_devices::{Card, Pinned};
use portfire_kernels::{Demand, Gpu, Lru, Placed, fetch};
use portfire_layout::StoredExpert;

use super::bank::Bank;
use super::helper::SPARED_CORES;
use crate::{Activation, Misses, Offload};

/// An estimate of what a layer loses when the CPU takes part through pinned memory.
const ERRAND_SECONDS: f64 = 25e-6;
/// The same where its kernels are launched one by one and it is waited for, as measured beside an H100.
const ROUND_TRIP_SECONDS: f64 = 2e-3;
/// The share of the experts that the card lacks which text is taken to miss, since some are far busier than others.
const MISSED_SHARE: f64 = 0.5;
/// Where the CPU is to take the misses, this much of its time again goes on copies, so that the card's set follows the text.
const COPYING_SHARE: f64 = 0.25;

/// With neither copy, misses are repacked from their files.
pub struct Backing {
    stored: Vec<StoredExpert>,
    /// As on the card, which reads them itself.
    pub pinned: Option<Pinned>,
    pub on_cpu: Option<(Arc<Experts>, Costs)>,
}

/// Seconds for one expert.
#[derive(Clone, Copy)]
pub struct Costs {
    /// To the card: from pinned memory, and from its file.
    fetch: f64,
    upload: f64,
    /// On the CPU, for one token.
    compute: f64,
    /// For each of many tokens. `None` where the CPU is to be used whatever it costs.
    each_of_many: Option<f64>,
}

impl Backing {
    /// Tries the first layer each way.
    pub fn soonest(gpu: &Gpu, offload: &Offload, bank: &Bank, experts: &[StoredExpert]) -> Result<Self> {
        let &Offload { ref card, misses, host_copies, .. } = offload;
        let mut backing = Self { stored: experts.to_vec(), pinned: None, on_cpu: None };
        if host_copies == 0 {
            log::warn!(
                "host memory cannot hold the experts: those that {card} lacks are read from the model's file, slowly"
            );
            return Ok(backing);
        }
        let wants_pin = gpu.reads_host_memory() && (misses != Misses::Cpu || host_copies > 1);
        let pinned = if wants_pin { pin(card, bank, experts)? } else { None };
        if misses == Misses::Copy {
            return Ok(Self { pinned: pinned.or_else(|| unpinned(card)), ..backing });
        }

        let on_cpu = load_on_cpu(bank, experts)?;
        let missed = likely_misses(offload, bank);
        let compute = time_cpu(&on_cpu, bank, bank.experts, [missed.ceil() as usize, 1]);
        let each_of_many = (misses == Misses::Auto).then(|| time_cpu(&on_cpu, bank, 6, [2, 32]));
        let upload = backing.time_copy(gpu, bank, 4)?;
        backing.pinned = pinned;
        let fetch = if backing.is_pinned() { backing.time_copy(gpu, bank, bank.experts)? } else { upload };
        backing.on_cpu = Some((on_cpu.into(), Costs { fetch, upload, compute, each_of_many }));
        if misses == Misses::Cpu {
            return Ok(backing);
        } else if !backing.is_pinned() {
            log::warn!(
                "{card} cannot pin host memory: missing experts are computed on the CPU, or read from the model's file"
            );
            return Ok(backing);
        }

        let has_both = host_copies > 1;
        let with_cpu = if has_both {
            missed * fetch * compute / (fetch + compute) + ERRAND_SECONDS
        } else {
            missed * compute + ROUND_TRIP_SECONDS
        };
        let way = if missed * fetch <= with_cpu {
            backing.on_cpu = None;
            "copied"
        } else if has_both {
            "shared between copies and the CPU"
        } else {
            backing.pinned = None;
            "computed on the CPU"
        };
        let [link, cpu] = [fetch, compute].map(|seconds| bank.form.bytes() as f64 / seconds / 1e9);
        log::info!(
            "missing experts are {way}: {card} reads them at {link:.1} GB/s, and the CPU at {cpu:.1} GB/s"
        );
        Ok(backing)
    }

    /// For the layer after `last`.
    pub fn like(last: &Self, card: &Card, bank: &Bank, experts: &[StoredExpert]) -> Result<Self> {
        let pinned =
            if last.is_pinned() { pin(card, bank, experts)?.or_else(|| unpinned(card)) } else { None };
        let on_cpu = |&(_, costs): &(_, Costs)| load_on_cpu(bank, experts).map(|own| (own.into(), costs));
        Ok(Self { stored: experts.to_vec(), pinned, on_cpu: last.on_cpu.as_ref().map(on_cpu).transpose()? })
    }

    /// Times the CPU anew on the first layer, which a large cache held much of while it was the only one.
    pub fn time_again(all: &mut [Self], offload: &Offload, bank: &Bank) {
        let Some((first, _)) = &all[0].on_cpu else { return };
        let compute = time_cpu(first, bank, bank.experts, [likely_misses(offload, bank).ceil() as usize, 1]);
        log::debug!("the CPU reads cold experts at {:.1} GB/s", bank.form.bytes() as f64 / compute / 1e9);
        all.iter_mut().flat_map(|backing| &mut backing.on_cpu).for_each(|(_, costs)| costs.compute = compute);
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// If the CPU is to take misses that each have so many tokens: its experts, and the share that is still copied.
    pub fn for_cpu(&self, tokens: usize) -> Option<(&Arc<Experts>, f64)> {
        let (experts, costs) = self.on_cpu.as_ref()?;
        let copy = if self.is_pinned() { costs.fetch } else { costs.upload };
        let is_sooner = costs.each_of_many.is_none_or(|each| costs.compute.max(tokens as f64 * each) < copy);
        // Both then work at once, and should end together.
        let is_shared = self.is_pinned() && costs.each_of_many.is_some();
        let seconds = costs.compute * if is_shared { 1.0 } else { COPYING_SHARE };
        (is_sooner || is_shared).then_some((experts, seconds / (seconds + copy)))
    }

    /// Copies the experts that have just been given slots.
    pub fn supply(&self, gpu: &Gpu, bank: &Bank, placed: &Placed) -> Result<()> {
        if let Some(pinned) = &self.pinned {
            // SAFETY: `pin` laid the experts out so, and the memory outlives the kernel: see `Store`'s `drop`.
            unsafe { fetch(gpu, &bank.pool, placed, pinned.address()) };
            return Ok(());
        }
        let (slots, misses) = placed.read(gpu).unwrap_or_else(|error| panic!("{error}"));
        let upload = |expert: usize| bank.pool.upload(&self.stored[expert..=expert], slots[expert] as usize);
        misses.into_iter().try_for_each(|expert| upload(expert as usize))
    }

    /// Seconds for each of up to `most` experts. The bank must be empty.
    fn time_copy(&self, gpu: &Gpu, bank: &Bank, most: usize) -> Result<f64> {
        let count = most.min(bank.experts).min(bank.pool.slots());
        let once = || {
            let (lru, start) = (Lru::new(gpu, count, bank.experts), Instant::now());
            self.supply(gpu, bank, &lru.place(gpu, 0, Demand::Ahead, 0..count, 1.0))?;
            lru.counts(gpu).unwrap_or_else(|error| panic!("{error}"));
            Ok(start.elapsed().as_secs_f64() / count as f64)
        };
        // The first run compiles the kernels.
        once().and_then(|_| once())
    }
}

/// Of a token, in one layer.
fn likely_misses(offload: &Offload, bank: &Bank) -> f64 {
    let lacking = 1.0 - bank.pool.slots() as f64 / (bank.layers.len() * bank.experts) as f64;
    offload.layers[0].active as f64 * lacking * MISSED_SHARE
}

fn load_on_cpu(Bank { form, .. }: &Bank, experts: &[StoredExpert]) -> Result<Experts> {
    Experts::load(experts, form.dtypes, form.width, form.inner)
}

fn pin(card: &Card, bank: &Bank, experts: &[StoredExpert]) -> Result<Option<Pinned>> {
    let Some(mut pinned) = card.pin(experts.len() * bank.form.bytes()) else { return Ok(None) };
    let mut rest = pinned.bytes_mut();
    for piece in bank.form.pieces() {
        let (own, others) = rest.split_at_mut(experts.len() * piece.bytes());
        piece.fill(experts, own)?;
        rest = others;
    }
    Ok(Some(pinned))
}

fn unpinned(card: &Card) -> Option<Pinned> {
    log::warn!("{card} cannot pin host memory: missing experts are read from the model's file, more slowly");
    None
}

/// Seconds for each token of each of up to `most` experts, of which so many come `together`.
fn time_cpu(experts: &Experts, bank: &Bank, most: usize, [together, tokens]: [usize; 2]) -> f64 {
    let count = most.min(bank.experts) * tokens;
    let picks =
        Vec::from_iter((0..count).map(|at| Pick { token: at % tokens, expert: at / tokens, weight: 1.0 }));
    let (x, mut out) = (vec![1.0; tokens * bank.form.width], vec![0.0; tokens * bank.form.width]);
    let time = |picks: &[Pick]| {
        let start = Instant::now();
        experts.add_outputs(&x, picks.into(), Activation::Silu, None, &mut out);
        start.elapsed().as_secs_f64() / picks.len() as f64
    };
    let mut times =
        sparing(SPARED_CORES, || Vec::from_iter(picks.chunks(together.max(1) * tokens).map(time)));
    // The median, since the first wakes the threads.
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2]
}

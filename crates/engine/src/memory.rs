//! The memory plan: which device has which blocks of a model, whether their experts stay there, and how long a
//! context fits. It is arithmetic alone, and is settled before anything is loaded.

use std::iter::successors;
use std::ops::Range;

use portfire_sched::PAGE;

use crate::progress;

/// A default context is shrunk to the first of these before weights leave the cards, and never below the second.
const SHORTEST_DEFAULTS: [usize; 2] = [2048, 512];
/// The longest default context where the cache takes its memory from the weights.
pub const CRAMPED_DEFAULT: usize = 8192;

/// What a device has, and what the model would need of it, in bytes. Block 0 is all that lies outside the layers.
pub struct Room<'a> {
    pub name: String,
    pub is_gpu: bool,
    pub available: u64,
    /// A step's activations and logits, with the allocator's slack.
    pub workspace: u64,
    /// What a pool leaves free, if that much is free without one.
    pub reserve: u64,
    /// For each block, its weights and its experts.
    pub blocks: Vec<[u64; 2]>,
    /// The smallest store, if experts can be offloaded from here.
    pub fewest_experts: Option<u64>,
    /// Whether they must be, whatever the room.
    pub must_offload: bool,
    pub cache: Box<MeasureCache<'a>>,
}

/// For a context and a pool: each block's cache, and whether the device can address it.
type MeasureCache<'a> = dyn Fn(usize, Option<usize>) -> Vec<(u64, bool)> + 'a;

/// How far a model may stray from its cards. In the order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Cards,
    /// Experts go to host memory.
    Experts,
    /// So do the last layers, which then run on the CPU.
    Processor,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    pub context: usize,
    /// Whether the user asked for that context.
    pub is_firm: bool,
    pub pool: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Fit {
    pub reach: Reach,
    pub context: usize,
    pub pool: Option<usize>,
    /// For each device that was weighed.
    pub shares: Vec<Share>,
}

#[derive(Debug, PartialEq)]
pub struct Share {
    pub blocks: Range<usize>,
    /// The bytes that are left for a store, where experts are offloaded.
    pub store: Option<u64>,
    /// Those that nothing takes.
    pub spare: u64,
}

impl Room<'_> {
    fn store(&self, reach: Reach) -> Option<u64> {
        self.fewest_experts.filter(|_| reach != Reach::Cards)
    }

    fn weights(&self, reach: Reach) -> impl Iterator<Item = u64> {
        let keeps_experts = self.store(reach).is_none();
        self.blocks.iter().map(move |[weights, experts]| weights + if keeps_experts { *experts } else { 0 })
    }

    /// What each block takes, and what there is for all of them.
    fn costs(&self, reach: Reach, context: usize, pool: Option<usize>) -> Option<(Vec<u64>, u64)> {
        let caches = (self.cache)(context, pool);
        if (self.must_offload && reach == Reach::Cards)
            || !caches.iter().all(|&(_, is_addressable)| is_addressable)
        {
            return None;
        }
        let costs =
            self.weights(reach).zip(caches).map(|(weights, (cache, _))| cache.saturating_add(weights));
        Some((
            costs.collect(),
            self.available.saturating_sub(self.workspace + self.store(reach).unwrap_or(0)),
        ))
    }
}

impl Wanted {
    fn shortest(self, default: usize) -> usize {
        if self.is_firm { self.context } else { self.context.min(default) }
    }

    /// A pool shrinks to one context before the context does.
    fn least_pool(self) -> Option<usize> {
        self.pool.and(Some(0))
    }
}

/// The plan that keeps the whole model on `rooms`' cards, with a context of some use.
pub fn fit_on_cards(rooms: &[Room], wanted: Wanted) -> Option<Fit> {
    fit_within(rooms, Reach::Cards, wanted, SHORTEST_DEFAULTS[0])
}

/// The best plan. Only the last of `rooms` may be the processor.
pub fn fit(rooms: &[Room], wanted: Wanted) -> Option<Fit> {
    let reaches = [Reach::Cards, Reach::Experts, Reach::Processor];
    SHORTEST_DEFAULTS
        .into_iter()
        .find_map(|shortest| reaches.into_iter().find_map(|reach| fit_within(rooms, reach, wanted, shortest)))
}

fn fit_within(rooms: &[Room], reach: Reach, wanted: Wanted, shortest: usize) -> Option<Fit> {
    let most = if wanted.is_firm || reach == Reach::Cards {
        wanted.context
    } else {
        wanted.context.min(CRAMPED_DEFAULT)
    };
    let context =
        Some(longest(rooms, reach, wanted, most)).filter(|&context| context >= wanted.shortest(shortest))?;
    let blocks = deal(rooms, reach, context, wanted.least_pool())?;
    let shares = |pool| {
        let share = |(room, blocks): (&Room, &Range<usize>)| {
            let (costs, space) = room.costs(reach, context, pool)?;
            let spare = space.checked_sub(costs[blocks.clone()].iter().sum())?;
            let store = room.store(reach).map(|fewest| fewest + spare);
            Some(Share { blocks: blocks.clone(), store, spare: if store.is_some() { 0 } else { spare } })
        };
        rooms.iter().zip(&blocks).map(share).collect::<Option<Vec<_>>>()
    };
    // A larger pool is only a convenience, so it leaves some memory to other programs, and takes none from weights.
    let least = shares(wanted.least_pool())?;
    let leaves_some = |shares: Vec<Share>| {
        let mut spares = rooms.iter().zip(&least).zip(shares);
        spares.all(|((room, least), share)| {
            let reserve = if room.reserve <= least.spare { room.reserve } else { 0 };
            share.spare >= reserve + (least.spare - reserve) / if room.is_gpu { 10 } else { 2 }
        })
    };
    let fits = |&pool: &usize| reach == Reach::Cards && shares(Some(pool)).is_some_and(leaves_some);
    let smaller = |&pool: &usize| (pool > PAGE).then_some(pool - pool.div_ceil(32));
    let pool = wanted.pool.map(|wanted| successors(Some(wanted), smaller).find(fits).unwrap_or(0));
    Some(Fit { reach, context, pool, shares: shares(pool)? })
}

/// The longest context that fits, up to `most`, or 0.
fn longest(rooms: &[Room], reach: Reach, wanted: Wanted, most: usize) -> usize {
    let fits = |context: usize| deal(rooms, reach, context, wanted.least_pool()).is_some();
    if fits(most) {
        return most;
    }
    let shorter: Vec<usize> = (PAGE..most).step_by(PAGE).collect();
    PAGE * shorter.partition_point(|&context| fits(context))
}

/// Runs of blocks that fill the same share of each card. The processor gets only what they cannot hold.
fn deal(rooms: &[Room], reach: Reach, context: usize, pool: Option<usize>) -> Option<Vec<Range<usize>>> {
    const WHOLE: u64 = 1 << 20;
    let usable = if reach == Reach::Processor {
        rooms.len()
    } else {
        rooms.iter().filter(|room| room.is_gpu).count().max(1)
    };
    let costs: Vec<_> =
        rooms[..usable].iter().map(|room| room.costs(reach, context, pool)).collect::<Option<_>>()?;
    let fill = |share: u64| {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (costs, space) in &costs {
            let start = runs.last().map_or(0, |run| run.end);
            let take = |left: &mut u64, &cost: &u64| left.checked_sub(cost).map(|rest| *left = rest);
            runs.push(start..start + costs[start..].iter().scan(space * share / WHOLE, take).count());
        }
        (!runs[0].is_empty() && runs[usable - 1].end == rooms[0].blocks.len()).then_some(runs)
    };
    let mut share = WHOLE;
    for step in (0..WHOLE.ilog2()).rev().map(|bit| 1 << bit).filter(|_| reach != Reach::Processor) {
        share -= fill(share - step).map_or(0, |_| step);
    }
    fill(share)
}

/// Why there is no plan, and the longest context that would have one, or 0.
pub fn refusal(rooms: &[Room], wanted: Wanted) -> (String, usize) {
    let (first, reach, context) = (&rooms[0], Reach::Processor, wanted.shortest(SHORTEST_DEFAULTS[1]));
    let cache = (first.cache)(context, wanted.least_pool());
    let cache = progress::size(cache.into_iter().fold(0, |sum, (bytes, _)| bytes.saturating_add(sum)));
    let weights = progress::size(first.weights(reach).sum::<u64>() + first.store(reach).unwrap_or(0));
    let with = if first.store(reach).is_some() { " with the fewest experts" } else { "" };
    let has = |room: &Room| format!("{}, which has {} to give", room.name, progress::size(room.available));
    let reason = format!(
        "the model does not fit on {}: the weights take {weights}{with}, the cache for {context} tokens {cache}, and a step {}",
        rooms.iter().map(has).collect::<Vec<_>>().join(", and "),
        progress::size(first.workspace),
    );
    (reason, longest(rooms, reach, wanted, context))
}

#[cfg(test)]
mod tests;

//! Which experts are in a pool's slots. The card keeps this itself, so that a miss needs no word from the host.

use std::ops::Range;

use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use portfire_core::MAX_EXPERTS;

use super::{NO_SLOT, Routes};
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::vendor::follow_previous;

const UNITS: usize = 256;
/// To keep one unit's search short, it is told the largest key in each of so many columns of slots, and the
/// misses in each run of so many experts.
const COLUMNS: usize = 32;
const RUN: usize = 16;

// A slot's key is its class, then the calls since its last use, then its expert counted from the end. The
// largest key is the next to go.
const EXPERT: u32 = MAX_EXPERTS as u32 - 1;
const TICK: u32 = MAX_EXPERTS as u32;
const AGE: u32 = USED - TICK;
const USED: u32 = 1 << 30;
const PASSING: u32 = 2 << 30;
const CLASS: u32 = 3 << 30;
const EMPTY: u32 = u32::MAX;

/// The state begins with the counts of hits and of misses, and the credit. Then each slot has its key and its layer.
const COUNTS: usize = 3;
/// The credit that a copy takes. Each miss earns its share of that.
const FEE: u32 = 1 << 16;
/// A call's copies are rounded up only from here: one too many holds the card up for longer than one too few.
const ROUNDING: u32 = 3 * FEE / 4;
/// 2³² over the golden ratio, whose multiples fall evenly.
const SCATTER: u32 = 0x9e37_79b9;

/// Which of a layer's experts are wanted.
#[derive(Clone, Copy)]
pub enum Demand<'a> {
    /// Those that were picked. Only these count as hits and misses.
    Picked(&'a Routes),
    /// The same in a long prompt, which would sweep the store clean. What it brings in is the first to go.
    Passing(&'a Routes),
    /// All, in passing, while the experts of the call before are still in use.
    Ahead,
}

pub struct Lru {
    state: Handle,
    /// One word: the least share of the misses that is admitted.
    least: Handle,
    slots: usize,
    /// In each layer.
    experts: usize,
}

/// Where a layer's experts are, for one call.
pub struct Placed {
    /// Each expert's slot. Then the number that have yet to be copied into theirs, and which those are.
    table: Handle,
    pub(super) experts: usize,
    /// Every slot is below it.
    pub(super) capacity: usize,
}

impl Placed {
    /// Those that are `present` have the slots from the first on.
    pub fn in_order(gpu: &Gpu, experts: usize, present: Range<usize>) -> Self {
        let slot = |expert| if present.contains(&expert) { (expert - present.start) as u32 } else { NO_SLOT };
        let mut words = Vec::from_iter((0..experts).map(slot));
        words.resize(2 * experts + 1, 0);
        Self {
            table: gpu.client.create_from_slice(bytemuck::cast_slice(&words)),
            experts,
            capacity: present.len(),
        }
    }

    /// Each expert's slot, and the experts that have yet to be copied there.
    pub fn read(&self, gpu: &Gpu) -> Result<(Vec<u32>, Vec<u32>), ServerError> {
        let mut slots: Vec<u32> = bytemuck::pod_collect_to_vec(&gpu.client.read_one(self.table.clone())?);
        let misses = slots.split_off(self.experts);
        Ok((slots, misses[1..][..misses[0] as usize].to_vec()))
    }

    /// A buffer that begins with each expert's slot.
    pub fn slots(&self) -> Handle {
        self.table.clone()
    }

    pub(super) fn argument(&self) -> BufferArg {
        slice::<u32>(&self.table, 2 * self.experts + 1)
    }
}

impl Lru {
    /// Their keys must fit in shared memory.
    pub const MAX_SLOTS: usize = 4096;

    pub fn new(gpu: &Gpu, slots: usize, experts: usize) -> Self {
        assert!((1..=Self::MAX_SLOTS).contains(&slots) && experts <= MAX_EXPERTS);
        let state = [vec![0; COUNTS], vec![EMPTY; 2 * slots]].concat();
        let [state, least] = [state, vec![0]].map(|words| gpu.client.create(Bytes::from_elems(words)));
        Self { state, least, slots, experts }
    }

    /// Whether to admit every miss from now on, whatever a call or a graph has asked for.
    pub fn admit_all(&self, gpu: &Gpu, is_so: bool) {
        gpu.client.write(&self.least, Bytes::from_elems(vec![FEE * u32::from(is_so)]));
    }

    /// Gives a slot to each wanted expert of `range`, and to no other. A miss takes the one that has been unused
    /// for longest, the lower expert's first; but only about the `admitted` share of misses get one, and none once all are in
    /// use.
    pub fn place(
        &self,
        gpu: &Gpu,
        layer: usize,
        demand: Demand,
        range: Range<usize>,
        admitted: f64,
    ) -> Placed {
        let placed =
            Placed { table: gpu.floats(2 * self.experts + 1), experts: self.experts, capacity: self.slots };
        let (chosen, picks, kind) = match demand {
            Demand::Picked(routes) => (&routes.experts, routes.count(), Kind::Picked),
            Demand::Passing(routes) => (&routes.experts, routes.count(), Kind::Passing),
            Demand::Ahead => (&gpu.floats(1), 0, Kind::Ahead),
        };
        let [first, end] = [range.start, range.end].map(|expert| expert.min(self.experts) as u32);
        let call = CallLaunch::new(
            picks as u32,
            layer as u32,
            first,
            end,
            (admitted * f64::from(FEE)).ceil() as u32,
            self.slots as u32,
        );
        let (state, chosen) =
            (slice::<u32>(&self.state, COUNTS + 2 * self.slots), slice::<u32>(chosen, picks));
        // SAFETY: experts outside the range are passed over, and the keys hold only those inside it.
        unsafe {
            launch!(
                gpu,
                place_experts,
                cubes(1, 1, 1),
                units(UNITS),
                state,
                slice::<u32>(&self.least, 1),
                chosen,
                placed.argument(),
                call,
                self.experts,
                kind,
                gpu.target,
            )
        };
        placed
    }

    /// The hits and the misses so far. Each wraps round.
    pub fn counts(&self, gpu: &Gpu) -> Result<[u32; 2], ServerError> {
        Ok(bytemuck::pod_read_unaligned(&gpu.client.read_one(self.state.clone())?[..size_of::<[u32; 2]>()]))
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Kind {
    Picked,
    Passing,
    Ahead,
}

#[derive(CubeLaunch, CubeType)]
struct Call {
    picks: u32,
    layer: u32,
    first: u32,
    end: u32,
    admitted: u32,
    slots: u32,
}

/// In place of a slot, for an expert that is wanted and has none yet.
const WANTED: u32 = NO_SLOT - 1;

#[cube(launch_unchecked, create_dummy_kernel)]
fn place_experts(
    state: &mut [u32],
    least: &[u32],
    chosen: &[u32],
    table: &mut [u32],
    call: &Call,
    #[comptime] experts: usize,
    #[comptime] kind: Kind,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (unit, slots) = (UNIT_POS as usize, call.slots as usize);
    let (runs, admitted) = (comptime!(experts.div_ceil(RUN)), call.admitted.max(least[0]));
    let mut places = Shared::<[u32]>::new_slice(comptime!(runs * RUN));
    for expert in range_stepped(UNIT_POS, comptime!((runs * RUN) as u32), CUBE_DIM_X) {
        let is_wanted = expert >= call.first && expert < call.end && comptime!(kind == Kind::Ahead);
        places[expert as usize] = select(is_wanted, WANTED, NO_SLOT);
    }
    sync_cube();
    for pick in range_stepped(unit, call.picks as usize, UNITS) {
        if chosen[pick] >= call.first && chosen[pick] < call.end {
            places[chosen[pick] as usize] = WANTED;
        }
    }
    sync_cube();

    // A slot that is in use has the key 0 here.
    let mut keys = Shared::<[u32]>::new_slice(Lru::MAX_SLOTS);
    for slot in range_stepped(unit, slots, UNITS) {
        let (old, layer) = (state[COUNTS + 2 * slot], state[COUNTS + 2 * slot + 1]);
        let mut key = select((old & AGE) == AGE, old, old + TICK);
        if layer == call.layer {
            let expert = (EXPERT - (old & EXPERT)) as usize;
            if places[expert] == WANTED {
                places[expert] = slot as u32;
                key = (old & EXPERT) | select(comptime!(kind == Kind::Picked), USED, old & CLASS);
            }
        }
        state[COUNTS + 2 * slot] = key;
        keys[slot] = select((key & AGE) > comptime!(u32::from(kind == Kind::Ahead) * TICK), key, 0);
    }
    // The first unit may now write the keys that others have just written.
    sync_storage();
    sync_cube();

    let mut largest = Shared::<[u32]>::new_slice(COLUMNS);
    // Each run's hits, and its misses in the upper half.
    let mut tallies = Shared::<[u32]>::new_slice(runs);
    if unit < COLUMNS {
        largest[unit] = select(unit < slots, keys[largest_of(&keys, unit, slots, COLUMNS)], 0);
    } else if unit < COLUMNS + runs {
        let mut tally = 0u32;
        #[unroll]
        for i in 0..RUN {
            let place = places[(unit - COLUMNS) * RUN + i];
            tally += u32::cast_from(place < WANTED) + (u32::cast_from(place == WANTED) << 16u32);
        }
        tallies[unit - COLUMNS] = tally;
    }
    sync_cube();
    if unit == 0 {
        let mut total = 0u32;
        #[unroll(runs <= 16)]
        for run in 0..runs {
            total += tallies[run];
        }
        // Calls that earn less than a copy save up for one.
        let (misses, credit) = (total >> 16u32, state[2] + (total >> 16u32) * admitted);
        let due = ((misses * admitted + FEE - ROUNDING) / FEE).max(u32::cast_from(credit >= FEE)).min(misses);
        state[2] = select(due > 0, 0, credit);
        // They are spread over the misses from a point that moves, so that no expert is always passed over.
        let mut turn = ((state[1] * SCATTER) >> 16u32) % misses.max(1);
        let mut copies = 0u32;
        for run in 0..select(due > 0, runs, 0) {
            for expert in run * RUN..select(tallies[run] > 0xffff, run + 1, run) * RUN {
                turn += select(places[expert] == WANTED, due, 0);
                if turn >= misses {
                    turn -= misses;
                    let slot = evict(&mut keys, &mut largest, slots);
                    if slot != NO_SLOT {
                        let class = comptime!(if kind == Kind::Picked { USED } else { PASSING });
                        state[COUNTS + 2 * slot as usize] = (EXPERT - expert as u32) | class;
                        state[COUNTS + 2 * slot as usize + 1] = call.layer;
                        places[expert] = slot;
                        table[experts + 1 + copies as usize] = expert as u32;
                        copies += 1;
                    }
                }
            }
        }
        table[experts] = copies;
        if comptime!(kind == Kind::Picked) {
            state[0] += total & 0xffff;
            state[1] += total >> 16u32;
        }
    }
    sync_cube();
    for expert in range_stepped(unit, experts, UNITS) {
        table[expert] = select(places[expert] == WANTED, NO_SLOT, places[expert]);
    }
}

/// The slot with the largest key, which is now in use; or `NO_SLOT` if all are. Misses are few, and each is
/// followed by a far longer copy, so one unit does this for them all.
#[cube]
fn evict(keys: &mut [u32], largest: &mut [u32], slots: usize) -> u32 {
    let column = largest_of(&*largest, 0, COLUMNS, 1usize);
    let slot = largest_of(&*keys, column, slots, COLUMNS);
    let evicted = select(largest[column] > 0, slot as u32, NO_SLOT);
    keys[slot] = 0;
    largest[column] = keys[largest_of(&*keys, column, slots, COLUMNS)];
    evicted
}

/// The index of the first of the largest among `keys[start..end]`, taken `step` apart.
#[cube]
fn largest_of(keys: &[u32], start: usize, end: usize, #[comptime] step: usize) -> usize {
    let mut best = start;
    let mut largest = 0u32;
    for at in range_stepped(start, end, step) {
        best = select(keys[at] > largest, at, best);
        largest = largest.max(keys[at]);
    }
    best
}

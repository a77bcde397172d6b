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
/// Slots whose keys a unit keeps in registers.
const EACH: usize = 16;
/// Misses are counted in runs of so many experts.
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
    pub const MAX_SLOTS: usize = UNITS * EACH;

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
    let (unit, slots, runs) = (UNIT_POS as usize, call.slots as usize, comptime!(experts.div_ceil(RUN)));
    // All are asked for at once, since the step waits for this kernel.
    let (admitted, hits_before, misses_before, saved) =
        (call.admitted.max(least[0]), state[0], state[1], state[2]);
    let mut keys = Array::<u32>::new(EACH);
    let mut layers = Array::<u32>::new(EACH);
    #[unroll]
    for i in 0..EACH {
        let at = COUNTS + 2 * (i * UNITS + unit).min(slots - 1);
        keys[i] = state[at];
        layers[i] = state[at + 1];
    }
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

    // From here on, a slot that is in use has the key 0.
    #[unroll]
    for i in 0..EACH {
        let (slot, old) = (i * UNITS + unit, keys[i]);
        let mut key = select((old & AGE) == AGE, old, old + TICK);
        if slot < slots {
            let expert = (EXPERT - (old & EXPERT)) as usize;
            if layers[i] == call.layer {
                if places[expert] == WANTED {
                    places[expert] = slot as u32;
                    key = (old & EXPERT) | select(comptime!(kind == Kind::Picked), USED, old & CLASS);
                }
            }
            state[COUNTS + 2 * slot] = key;
        }
        keys[i] =
            select(slot < slots && (key & AGE) > comptime!(u32::from(kind == Kind::Ahead) * TICK), key, 0);
    }
    sync_cube();

    // Each run's hits, and its misses in the upper half.
    let mut tallies = Shared::<[u32]>::new_slice(runs);
    if unit < runs {
        tallies[unit] = tally(&places, unit, RUN);
    }
    sync_cube();
    let total = sum_of_first(&tallies, runs, runs);
    let (misses, credit) = (total >> 16u32, saved + (total >> 16u32) * admitted);
    // Calls that earn less than a copy save up for one.
    let due = ((misses * admitted + FEE - ROUNDING) / FEE).max(u32::cast_from(credit >= FEE)).min(misses);

    // Copies are spread over the misses from a point that moves, so that no expert is always passed over.
    let mut admissions = Shared::<[u32]>::new_slice(experts);
    for expert in range_stepped(unit, experts, UNITS) {
        if places[expert] == WANTED {
            let before =
                sum_of_first(&tallies, expert / RUN, runs) + tally(&places, expert / RUN, expert % RUN);
            let start = ((misses_before * SCATTER) >> 16u32) % misses + (before >> 16u32) * due;
            if (start + due) / misses > start / misses {
                admissions[(start / misses) as usize] = expert as u32;
            }
        }
    }
    sync_cube();
    let mut copies = 0u32;
    for copy in 0..due as usize {
        let (slot, is_any) = evict(&mut keys, comptime!(target.team));
        if slot != NO_SLOT {
            let (expert, class) =
                (admissions[copy], comptime!(if kind == Kind::Picked { USED } else { PASSING }));
            state[COUNTS + 2 * slot as usize] = (EXPERT - expert) | class;
            state[COUNTS + 2 * slot as usize + 1] = call.layer;
            places[expert as usize] = slot;
            table[experts + 1 + copy] = expert;
        }
        copies += u32::cast_from(is_any);
    }
    // Every unit has read the counts by now.
    sync_storage();
    sync_cube();
    if unit == 0 {
        table[experts] = copies;
        state[2] = select(due > 0, 0, credit);
        if comptime!(kind == Kind::Picked) {
            state[0] = hits_before + (total & 0xffff);
            state[1] = misses_before + misses;
        }
    }
    for expert in range_stepped(unit, experts, UNITS) {
        table[expert] = select(places[expert] == WANTED, NO_SLOT, places[expert]);
    }
}

/// Of the first `count` experts of a run.
#[cube]
fn tally(places: &[u32], run: usize, count: usize) -> u32 {
    let mut tally = 0u32;
    #[unroll]
    for i in 0..RUN {
        let place = select(i < count, places[run * RUN + i], NO_SLOT);
        tally += u32::cast_from(place < WANTED) + (u32::cast_from(place == WANTED) << 16u32);
    }
    tally
}

#[cube]
fn sum_of_first(tallies: &[u32], count: usize, #[comptime] runs: usize) -> u32 {
    let mut sum = 0u32;
    #[unroll]
    for run in 0..runs {
        sum += select(run < count, tallies[run], 0);
    }
    sum
}

/// The slot with the largest key is now in use. Its own unit gets its number, and the others `NO_SLOT`. All are told
/// whether there was one.
#[cube]
fn evict(keys: &mut Array<u32>, #[comptime] team: usize) -> (u32, bool) {
    let mut own = 0u32;
    let mut slot = 0u32;
    #[unroll]
    for i in 0..EACH {
        slot = select(keys[i] > own, comptime!((i * UNITS) as u32) + UNIT_POS, slot);
        own = own.max(keys[i]);
    }
    let largest = largest_in_cube(own, team);
    let first = NO_SLOT - largest_in_cube(select(own == largest && own > 0, NO_SLOT - slot, 0), team);
    #[unroll]
    for i in 0..EACH {
        keys[i] = select(comptime!((i * UNITS) as u32) + UNIT_POS == first, 0, keys[i]);
    }
    (select(first % UNITS as u32 == UNIT_POS, first, NO_SLOT), largest > 0)
}

#[cube]
fn largest_in_cube(value: u32, #[comptime] team: usize) -> u32 {
    let mut largest = value;
    #[unroll]
    for bit in 0..comptime!(team.ilog2() as usize) {
        largest = largest.max(plane_shuffle_xor(largest, comptime!(1u32 << bit)));
    }
    let mut of_teams = Shared::<[u32]>::new_slice(comptime!(UNITS / team));
    if UNIT_POS as usize % team == 0 {
        of_teams[UNIT_POS as usize / team] = largest;
    }
    sync_cube();
    #[unroll]
    for other in 0..comptime!(UNITS / team) {
        largest = largest.max(of_teams[other]);
    }
    sync_cube();
    largest
}

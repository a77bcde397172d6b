//! Picks that a card sends to the CPU through pinned memory. Neither calls the driver for that, so a graph can hold it.
//!
//! The card leaves an errand on a *desk*, does its own share, and then waits until the desk is clear.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{NO_SLOT, Placed, Routes};
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_cube_once};
use crate::vendor::follow_previous;
use crate::vendor::host_memory::{fence, load, pause, store};

const UNITS: usize = 256;

/// Where the words of an errand lie.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Desk {
    /// The most of each.
    pub picks: usize,
    pub values: usize,
}

/// One that has been sent, unless no pick lacked a slot.
pub struct Errand {
    was_sent: Handle,
    address: u64,
    rows: u64,
    values: usize,
}

impl Desk {
    /// The errand's number of tokens, or 0 once it is done.
    pub const TOKENS: usize = 0;
    /// A cache line further on, since the first word is polled.
    pub const LAYER: usize = 32;
    /// Each pick's expert, or `NO_SLOT` if the card has it; and its weight.
    pub const PICKS: usize = 64;

    /// The experts' input, which their summed outputs then replace.
    pub fn rows(self) -> usize {
        (Self::PICKS + 2 * self.picks).next_multiple_of(32)
    }

    pub fn words(self) -> usize {
        self.rows() + self.values
    }

    /// `x` has a row of `width` for each token.
    ///
    /// # Safety
    /// Until the errand has been collected, `address` must be [`words`](Self::words) of coherent pinned memory.
    pub unsafe fn send(
        self,
        gpu: &Gpu,
        address: u64,
        layer: usize,
        (x, width): (&Handle, usize),
        routes: &Routes,
        placed: &Placed,
    ) -> Errand {
        let (picks, values, was_sent) = (routes.count(), routes.tokens * width, gpu.floats(1));
        assert!(picks <= self.picks && values <= self.values && gpu.reads_host_memory());
        let rows = address + 4 * self.rows() as u64;
        let [layer, tokens] = [layer, routes.tokens].map(|number| number as u32);
        let sheet = SheetLaunch::new(address, rows, layer, tokens, picks as u32, values as u32);
        // SAFETY: the errand fits the desk, and `Routes` vouches for its experts.
        unsafe {
            launch!(
                gpu,
                send_misses,
                cubes(1, 1, 1),
                units(UNITS),
                slice::<f32>(x, values),
                slice::<u32>(&routes.experts, picks),
                slice::<f32>(&routes.weights, picks),
                placed.argument(),
                slice::<u32>(&was_sent, 1),
                sheet,
                gpu.target
            )
        };
        Errand { was_sent, address, rows, values }
    }
}

impl Errand {
    /// `sum` plus the CPU's outputs.
    pub fn collect(self, gpu: &Gpu, sum: &Handle) -> Handle {
        let Self { was_sent, address, rows, values } = self;
        let out = gpu.floats(values);
        let (grid, was_sent) = (cubes(values.div_ceil(UNITS), 1, 1), slice::<u32>(&was_sent, 1));
        let [sum, sums] = [sum, &out].map(|buffer| slice::<f32>(buffer, values));
        // SAFETY: the promise made to `send`, and units past the last value do nothing.
        unsafe {
            launch!(
                gpu,
                collect_misses,
                grid,
                units(UNITS),
                was_sent,
                sum,
                sums,
                address,
                rows,
                values as u32,
                gpu.target
            )
        };
        out
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sheet {
    address: u64,
    rows: u64,
    layer: u32,
    tokens: u32,
    picks: u32,
    values: u32,
}

#[cube]
fn word(address: u64, index: usize) -> u64 {
    address + u64::cast_from(index) * 4
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn send_misses(
    x: &[f32],
    experts: &[u32],
    weights: &[f32],
    slots: &[u32],
    was_sent: &mut [u32],
    sheet: &Sheet,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (unit, isa) = (UNIT_POS as usize, comptime!(target.isa));
    let mut misses = 0.0f32;
    for pick in range_stepped(unit, sheet.picks as usize, UNITS) {
        let (is_missed, at) = (slots[experts[pick] as usize] == NO_SLOT, Desk::PICKS + 2 * pick);
        store(word(sheet.address, at), select(is_missed, experts[pick], NO_SLOT), isa);
        store(word(sheet.address, at + 1), u32::reinterpret(weights[pick]), isa);
        misses += f32::cast_from(is_missed);
    }
    let has_misses = across_cube_once(misses, UNITS, comptime!(target.team), Fold::Sum) > 0.0;
    if has_misses {
        for at in range_stepped(unit, sheet.values as usize, UNITS) {
            store(word(sheet.rows, at), u32::reinterpret(x[at]), isa);
        }
        if unit == 0 {
            store(word(sheet.address, Desk::LAYER), sheet.layer, isa);
        }
        fence(isa);
    }
    sync_cube();
    if unit == 0 {
        was_sent[0] = u32::cast_from(has_misses);
        if has_misses {
            store(word(sheet.address, Desk::TOKENS), sheet.tokens, isa);
        }
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn collect_misses(
    was_sent: &[u32],
    sum: &[f32],
    out: &mut [f32],
    address: u64,
    rows: u64,
    values: u32,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (at, isa) = (ABSOLUTE_POS_X.min(values - 1) as usize, comptime!(target.isa));
    let mut value = sum[at];
    if was_sent[0] != 0 {
        if UNIT_POS == 0 {
            while load(word(address, Desk::TOKENS), isa) != 0 {
                pause(isa);
            }
            fence(isa);
        }
        sync_cube();
        value += f32::reinterpret(load(word(rows, at), isa));
    }
    if ABSOLUTE_POS_X < values {
        out[at] = value;
    }
}

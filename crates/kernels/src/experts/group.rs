//! Picks sorted by expert and cut into tiles, for matrix cores.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::gpu::{Gpu, cubes, slice, units};
use crate::linear::gather::TILE_WORDS;
use crate::linear::tiled::tile_for;

const UNITS: usize = 128;

/// The list that `Gather` describes.
pub struct Groups {
    list: Handle,
    /// The size of a tile, and their number. Some are empty.
    pub tiling: (usize, usize),
}

impl Groups {
    /// `chosen` has an expert for each of `picks`.
    pub fn of(gpu: &Gpu, chosen: &Handle, picks: usize, experts: usize) -> Self {
        let tile = tile_for(gpu, picks / experts);
        let tiles = picks / tile + experts;
        let groups = Self { list: gpu.floats(TILE_WORDS * tiles + picks), tiling: (tile, tiles) };
        let (grid, chosen, list) = (cubes(experts, 1, 1), slice::<u32>(chosen, picks), groups.argument());
        // SAFETY: the experts' runs of tiles and of picks lie end to end, and so fill the list exactly.
        unsafe {
            group_picks::launch_unchecked(&gpu.client, grid, units(UNITS), chosen, list, picks as u32, tile)
        };
        groups
    }

    pub fn argument(&self) -> BufferArg {
        slice::<u32>(&self.list, self.list.size_in_used() as usize / 4)
    }
}

/// A cube for each expert, and a run of the picks for each unit.
#[cube(launch_unchecked)]
fn group_picks(chosen: &[u32], list: &mut [u32], picks: u32, #[comptime] tile: usize) {
    let (expert, unit, picks) = (CUBE_POS_X as usize, UNIT_POS as usize, picks as usize);
    let length = (picks + UNITS - 1) / UNITS;
    let (from, to) = (unit * length, ((unit + 1) * length).min(picks));
    let mut lower = Shared::<[usize]>::new_slice(UNITS);
    let mut equal = Shared::<[usize]>::new_slice(UNITS);
    let mut own_lower = 0usize;
    let mut own_equal = 0usize;
    for pick in from..to {
        own_lower += usize::cast_from(chosen[pick] < CUBE_POS_X);
        own_equal += usize::cast_from(chosen[pick] == CUBE_POS_X);
    }
    lower[unit] = own_lower;
    equal[unit] = own_equal;
    sync_cube();
    let mut start = 0usize;
    let mut count = 0usize;
    let mut ahead = 0usize;
    for other in 0..CUBE_DIM_X as usize {
        start += lower[other];
        count += equal[other];
        ahead += select(other < unit, equal[other], 0);
    }

    let first_pick = TILE_WORDS * (picks / tile + CUBE_COUNT_X as usize) + start;
    for pick in from..to {
        if chosen[pick] == CUBE_POS_X {
            list[first_pick + ahead] = pick as u32;
            ahead += 1;
        }
    }
    // With a spare tile for each expert, none needs to know how the others' picks round up.
    for index in range_stepped(unit, (start + count) / tile - start / tile + 1, UNITS) {
        let at = TILE_WORDS * (start / tile + expert + index);
        list[at] = CUBE_POS_X;
        list[at + 1] = (first_pick + index * tile) as u32;
        list[at + 2] = (count - count.min(index * tile)).min(tile) as u32;
    }
}

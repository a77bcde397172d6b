//! Reductions over teams and cubes. A team is a run of lanes, a power of two long, inside one plane:
//! written against teams, a kernel is right for planes of 8, 32 and 64.

use cubecl::prelude::*;

use crate::target::{Isa, Target};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Fold {
    Sum,
    Max,
}

#[cube]
fn fold(a: f32, b: f32, #[comptime] how: Fold) -> f32 {
    match how {
        Fold::Sum => a + b,
        Fold::Max => a.max(b),
    }
}

/// Folds `value` over `lanes` lanes that lie `stride` apart. Each of them gets the result.
#[cube]
pub fn across(value: f32, #[comptime] lanes: usize, #[comptime] stride: usize, #[comptime] how: Fold) -> f32 {
    let mut value = value;
    #[unroll]
    for bit in 0..comptime!(lanes.ilog2() as usize) {
        value = fold(value, plane_shuffle_xor(value, comptime!((stride << bit) as u32)), how);
    }
    value
}

#[cube]
pub fn across_team(value: f32, #[comptime] team: usize, #[comptime] how: Fold) -> f32 {
    across(value, team, 1usize, how)
}

/// Folds `value` over a cube of `units` units, which must all make the call.
#[cube]
pub fn across_cube(
    value: f32,
    #[comptime] units: usize,
    #[comptime] team: usize,
    #[comptime] how: Fold,
) -> f32 {
    let total = across_cube_once(value, units, team, how);
    // In a loop, the next call writes the same slots.
    sync_cube();
    total
}

/// The same with one barrier, for a place that is in no loop.
#[cube]
pub fn across_cube_once(
    value: f32,
    #[comptime] units: usize,
    #[comptime] team: usize,
    #[comptime] how: Fold,
) -> f32 {
    let teams = comptime!(units / team);
    let mut parts = Shared::<[f32]>::new_slice(teams);
    let unit = UNIT_POS as usize;
    let part = across_team(value, team, how);
    if unit % team == 0 {
        parts[unit / team] = part;
    }
    sync_cube();
    let lanes = comptime!(teams.min(team));
    let mut total = parts[unit % lanes];
    #[unroll]
    for i in 1..comptime!(teams / lanes) {
        total = fold(total, parts[i * lanes + unit % lanes], how);
    }
    across_team(total, lanes, how)
}

/// This unit's team. Once NVIDIA's compiler knows that a plane's lanes agree on it, their shuffles need no checks.
#[cube]
pub fn own_team(#[comptime] target: Target) -> usize {
    let team = UNIT_POS / comptime!(target.team as u32);
    (if comptime!(target.isa == Isa::Nvidia) { plane_broadcast(team, 0u32) } else { team }) as usize
}

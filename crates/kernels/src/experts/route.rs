//! Each token's choice of experts.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_core::Routing;

use super::group::Groups;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::linear::vector::MAX_TOKENS;
use crate::target::Target;
use crate::team::{Fold, across_cube};
use crate::vendor::follow_previous;

const UNITS: usize = 128;
/// Keys that a unit asks for at once.
const RUN: usize = 16;

/// The picks of a step, token by token.
pub struct Routes {
    pub(super) routing: Routing,
    pub(super) tokens: usize,
    pub(super) experts: Handle,
    pub(super) weights: Handle,
    /// Where there are enough picks that experts share them.
    pub(super) groups: Option<Groups>,
}

impl Routes {
    /// Of experts with equal `logits`, the first is taken. Weights are multiplied by `scale`, and by their
    /// experts' `factors`. `preferences` are added to sigmoids for the choice alone.
    pub fn choose(
        gpu: &Gpu,
        logits: &Handle,
        tokens: usize,
        routing: Routing,
        scale: f32,
        [factors, preferences]: [Option<&Handle>; 2],
    ) -> Self {
        assert!((1..=routing.experts).contains(&routing.active));
        let picks = tokens * routing.active;
        let [experts, weights] = [(); 2].map(|()| gpu.floats(picks));
        // SAFETY: a cube reads its token's logits. Their ranks are all different, so it writes each of its picks.
        unsafe {
            launch!(
                gpu,
                choose_experts,
                cubes(tokens, 1, 1),
                units(choosers(routing)),
                slice::<f32>(logits, tokens * routing.experts),
                slice::<u32>(&experts, picks),
                slice::<f32>(&weights, picks),
                scale,
                factors.map(|factors| slice::<f32>(factors, routing.experts)).into(),
                preferences.map(|preferences| slice::<f32>(preferences, routing.experts)).into(),
                [factors.is_some(), preferences.is_some()],
                routing,
                gpu.target
            )
        };
        Self::grouped(gpu, routing, tokens, experts, weights)
    }

    /// Each token takes each of `count` experts in turn, with no weights.
    pub(super) fn to_all(gpu: &Gpu, tokens: usize, count: usize) -> Self {
        let (picks, experts) = (tokens * count, gpu.floats(tokens * count));
        let (grid, list) = (cubes(picks.div_ceil(UNITS), 1, 1), slice::<u32>(&experts, picks));
        // SAFETY: units past the last pick do nothing.
        unsafe {
            launch!(gpu, count_in_turn, grid, units(UNITS), list, picks as u32, count as u32, gpu.target)
        };
        let routing = Routing { experts: count, active: count, normalizes: false, is_sigmoid: false };
        Self::grouped(gpu, routing, tokens, experts.clone(), experts)
    }

    fn grouped(gpu: &Gpu, routing: Routing, tokens: usize, experts: Handle, weights: Handle) -> Self {
        let picks = tokens * routing.active;
        let is_many = tokens > MAX_TOKENS && picks > routing.experts;
        let groups = is_many.then(|| Groups::of(gpu, &experts, picks, routing.experts));
        Self { routing, tokens, experts, weights, groups }
    }

    pub fn count(&self) -> usize {
        self.tokens * self.routing.active
    }

    /// Each pick's expert, as u32, and its weight, as f32.
    pub fn buffers(&self) -> [Handle; 2] {
        [self.experts.clone(), self.weights.clone()]
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn count_in_turn(experts: &mut [u32], picks: u32, count: u32, #[comptime] target: Target) {
    follow_previous(target);
    if ABSOLUTE_POS_X < picks {
        experts[ABSOLUTE_POS_X as usize] = ABSOLUTE_POS_X % count;
    }
}

/// The units that rank one token's experts.
fn choosers(routing: Routing) -> usize {
    routing.experts.next_power_of_two().clamp(UNITS / 2, 2 * UNITS)
}

/// What experts are ranked by.
#[cube]
fn key(logit: f32, expert: usize, preferences: &ComptimeOption<Box<[f32]>>) -> i32 {
    #[comptime]
    match preferences {
        ComptimeOption::Some(preferences) => ordered(sigmoid(logit) + preferences[expert]),
        ComptimeOption::None => ordered(logit),
    }
}

#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Integers in the order of the floats, with a place for NaN too.
#[cube]
fn ordered(value: f32) -> i32 {
    let bits = i32::reinterpret(value);
    bits ^ ((bits >> 31i32) & 0x7fff_ffffi32)
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn choose_experts(
    logits: &[f32],
    experts: &mut [u32],
    weights: &mut [f32],
    scale: f32,
    factors: &ComptimeOption<Box<[f32]>>,
    preferences: &ComptimeOption<Box<[f32]>>,
    // CubeCL's hash of an option leaves out which variant it is.
    #[comptime] _present: [bool; 2],
    #[comptime] routing: Routing,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (team, units) = comptime!((target.team, choosers(routing)));
    let (count, active, each) = comptime!((routing.experts, routing.active, routing.experts.div_ceil(units)));
    let (token, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let mut keys = Shared::<[i32]>::new_aligned_slice(comptime!(each * units), 16usize);
    let mut own = Array::<f32>::new(each);
    let mut largest = f32::new(-3e38f32);
    #[unroll]
    for i in 0..each {
        let expert = (i * units + unit).min(count - 1);
        own[i] = logits[token * count + expert];
        keys[i * units + unit] = select(i * units + unit < count, key(own[i], expert, preferences), i32::MIN);
        largest = largest.max(own[i]);
    }
    // Its barrier also publishes the keys.
    let largest = across_cube(largest, units, team, Fold::Max);

    let mut ranks = Array::<usize>::new(each);
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..each {
        let (expert, key) = (i * units + unit, keys[i * units + unit]);
        let mut rank = 0usize;
        for first in range_stepped(0usize, count, RUN) {
            #[unroll]
            for j in 0..RUN {
                let other = keys[first + j];
                rank += usize::cast_from((other > key) | ((other == key) & (first + j < expert)));
            }
        }
        ranks[i] = select(expert < count, rank, count);
        own[i] = if comptime!(routing.is_sigmoid) { sigmoid(own[i]) } else { (own[i] - largest).exp() };
        total += select(ranks[i] < comptime!(if routing.normalizes { active } else { count }), own[i], 0.0);
    }
    let total = if comptime!(routing.is_sigmoid && !routing.normalizes) {
        1.0f32.runtime()
    } else {
        across_cube(total, units, team, Fold::Sum) + 1e-20
    };
    #[unroll]
    for i in 0..each {
        if ranks[i] < active {
            experts[token * active + ranks[i]] = (i * units + unit) as u32;
            #[comptime]
            if let ComptimeOption::Some(factors) = factors {
                own[i] *= factors[i * units + unit];
            }
            weights[token * active + ranks[i]] = scale * own[i] / total;
        }
    }
}

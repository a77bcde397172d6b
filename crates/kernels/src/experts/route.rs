//! Each token's choice of experts.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::group::Groups;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::linear::vector::MAX_TOKENS;
use crate::target::Target;
use crate::team::{Fold, across_cube};
use crate::vendor::follow_previous;

const UNITS: usize = 128;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Routing {
    pub experts: usize,
    /// For each token.
    pub active: usize,
    /// Whether the softmax is over the chosen experts, and not over all.
    pub normalizes: bool,
}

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
    /// experts' `factors`.
    pub fn choose(
        gpu: &Gpu,
        logits: &Handle,
        tokens: usize,
        routing: Routing,
        scale: f32,
        factors: Option<&Handle>,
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
                units(UNITS),
                slice::<f32>(logits, tokens * routing.experts),
                slice::<u32>(&experts, picks),
                slice::<f32>(&weights, picks),
                scale,
                factors.map(|factors| slice::<f32>(factors, routing.experts)).into(),
                routing,
                gpu.target
            )
        };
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
    #[comptime] routing: Routing,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let team = comptime!(target.team);
    let (count, active, each) = comptime!((routing.experts, routing.active, routing.experts.div_ceil(UNITS)));
    let (token, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let mut keys = Shared::<[i32]>::new_slice(comptime!(each * UNITS));
    let mut own = Array::<f32>::new(each);
    let mut largest = f32::new(-3e38f32);
    #[unroll]
    for i in 0..each {
        own[i] = logits[token * count + (i * UNITS + unit).min(count - 1)];
        keys[i * UNITS + unit] = ordered(own[i]);
        largest = largest.max(own[i]);
    }
    // Its barrier also publishes the keys.
    let largest = across_cube(largest, UNITS, team, Fold::Max);

    let mut ranks = Array::<usize>::new(each);
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..each {
        let (expert, key) = (i * UNITS + unit, ordered(own[i]));
        let mut rank = 0usize;
        for other in 0..count {
            rank += usize::cast_from(keys[other] > key || (keys[other] == key && other < expert));
        }
        ranks[i] = select(expert < count, rank, count);
        own[i] = (own[i] - largest).exp();
        total += select(ranks[i] < comptime!(if routing.normalizes { active } else { count }), own[i], 0.0);
    }
    let total = across_cube(total, UNITS, team, Fold::Sum);
    #[unroll]
    for i in 0..each {
        if ranks[i] < active {
            experts[token * active + ranks[i]] = (i * UNITS + unit) as u32;
            #[comptime]
            if let ComptimeOption::Some(factors) = factors {
                own[i] *= factors[i * UNITS + unit];
            }
            weights[token * active + ranks[i]] = scale * own[i] / total;
        }
    }
}

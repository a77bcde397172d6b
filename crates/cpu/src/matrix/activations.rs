//! Activations rounded to eight bits, for products with block-quantised weights.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable, cast};
use portfire_core::blocks::Group;

use super::tile::RUN;
use crate::pool;
use crate::pool::task_rows;
use crate::scoped::with_setting;
use crate::simd::{Isa, Kernel, LANES, ROUNDER, Simd};

/// A group whose scale is this many times the median gets a remainder.
const OUTLIER: f32 = 1.5;
/// Bounds what remainders add to a product's time.
const GROUPS_PER_REMAINDER: usize = 4;

thread_local! {
    static KEEPS_EVERY_REMAINDER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with activations of about 15 bits in this thread's products, which then take twice as long.
pub fn with_fine_rounding(work: &mut dyn FnMut()) {
    with_setting(&KEEPS_EVERY_REMAINDER, true, work);
}

/// 32 activations, each `scale` times a code within ±127.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activations {
    /// Four signed codes each.
    pub quads: [u32; Group::LEN / 4],
    /// NaN if any activation was not finite.
    pub scale: f32,
    /// Of the rounded values: what the offset of a group of weights multiplies.
    pub sum: f32,
    pub half_sums: [f32; 2],
    /// -128 times the sum of the codes: it undoes counting signed weights as 128 higher.
    pub lift: i32,
}

/// What rounding lost in one of a token's coarsest groups. A few channels of a trained model are far larger than the
/// rest, and leave few codes for their neighbours.
pub struct Remainder {
    pub token: u32,
    pub group: u32,
    pub lost: Activations,
}

/// Some tokens' activations.
pub struct Rounded {
    /// Token by token.
    groups: Vec<Activations>,
    token_groups: usize,
    /// For each run of [`RUN`] tokens. Neighbours have mostly the same groups, so each list is in the order of those.
    remainders: Vec<Vec<Remainder>>,
}

impl Rounded {
    #[inline(always)]
    pub fn groups(&self, token: usize) -> &[Activations] {
        &self.groups[token * self.token_groups..][..self.token_groups]
    }

    /// Those of the run that has `token`.
    #[inline(always)]
    pub fn remainders(&self, token: usize) -> &[Remainder] {
        &self.remainders[token / RUN]
    }
}

pub fn quantize(isa: Isa, x: &[f32], columns: usize) -> Rounded {
    let (token_groups, is_fine) = (columns / Group::LEN, KEEPS_EVERY_REMAINDER.get());
    let mut groups = vec![Activations::zeroed(); x.len() / Group::LEN];
    let mut runs = Vec::from_iter(groups.chunks_mut(RUN * token_groups).map(|own| (own, Vec::new())));
    pool::run_chunks(&mut runs, task_rows(RUN * columns), |first, runs| {
        for (run, (groups, remainders)) in (first..).zip(runs) {
            for (token, groups) in (run * RUN..).zip(groups.chunks_exact_mut(token_groups)) {
                let x = x[token * columns..][..columns].as_chunks().0;
                isa.run(Quantize { x, token: token as u32, is_fine, groups, remainders });
            }
            remainders.sort_unstable_by_key(|own| (own.group, own.token));
        }
    });
    let remainders = runs.into_iter().map(|(_, remainders)| remainders).collect();
    Rounded { groups, token_groups, remainders }
}

struct Quantize<'a> {
    x: &'a [[f32; Group::LEN]],
    token: u32,
    is_fine: bool,
    groups: &'a mut [Activations],
    remainders: &'a mut Vec<Remainder>,
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { token, groups, remainders, .. } = self;
        for (x, group) in self.x.iter().zip(&mut *groups) {
            *group = round(s, x);
        }
        for index in if self.is_fine { (0..groups.len()).collect() } else { coarsest(groups) } {
            let (group, mut lost) = (&groups[index], self.x[index]);
            for (lost, code) in lost.iter_mut().zip(cast::<_, [i8; Group::LEN]>(group.quads)) {
                *lost -= group.scale * f32::from(code);
            }
            remainders.push(Remainder { token, group: index as u32, lost: round(s, &lost) });
        }
    }
}

/// The groups whose scales stand out most from the median one.
fn coarsest(groups: &[Activations]) -> Vec<usize> {
    let mut ranked: Vec<(f32, usize)> = groups.iter().map(|group| group.scale).zip(0..).collect();
    let coarser_first = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0);
    let (coarser, &mut (median, _), _) = ranked.select_nth_unstable_by(groups.len() / 2, coarser_first);
    let mut outliers: Vec<_> =
        coarser.iter().filter(|(scale, _)| *scale > OUTLIER * median).copied().collect();
    outliers.sort_unstable_by(coarser_first);
    outliers.into_iter().take(groups.len().div_ceil(GROUPS_PER_REMAINDER)).map(|(_, index)| index).collect()
}

#[inline(always)]
fn round<S: Simd>(s: S, x: &[f32; Group::LEN]) -> Activations {
    let x: [S::Floats; Group::LEN / LANES] = cast(*x);
    let mut largest = s.splat(0.0);
    for x in x {
        largest = s.max(largest, cast(s.and(cast(x), s.splat_int(u32::MAX >> 1))));
    }
    // The floor keeps the inverse finite.
    let scale = (s.max_lane(largest) / 127.0).max(f32::MIN_POSITIVE);
    let inverse = s.splat(scale.recip());
    let (mut ints, mut codes) = ([s.splat_int(0); 2], x);
    for i in 0..x.len() {
        let rounded = s.mul_add(x[i], inverse, s.splat(ROUNDER));
        (ints[i], codes[i]) = (cast(rounded), s.add(rounded, s.splat(-ROUNDER)));
    }
    let halves = [s.sum_lanes(codes[0]), s.sum_lanes(codes[1])];
    let sum = halves[0] + halves[1];
    if sum.is_finite() {
        let half_sums = [halves[0] * scale, halves[1] * scale];
        Activations {
            quads: cast(s.low_bytes(ints)),
            scale,
            sum: sum * scale,
            half_sums,
            lift: -128 * sum as i32,
        }
    } else {
        Activations { scale: f32::NAN, ..Activations::zeroed() }
    }
}

//! Activations rounded to eight bits, for products with block-quantised weights.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable, cast};
use portfire_core::blocks::Group;

use crate::pool;
use crate::pool::task_rows;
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
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            KEEPS_EVERY_REMAINDER.set(self.0);
        }
    }

    let _restore = Restore(KEEPS_EVERY_REMAINDER.replace(true));
    work();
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
}

/// One token's activations.
#[derive(Clone, Default)]
pub struct Rounded {
    pub groups: Vec<Activations>,
    /// What rounding lost in the coarsest groups, each with its index. A few channels of a trained model
    /// are far larger than the rest, and leave few codes for their neighbours.
    pub remainders: Vec<(usize, Activations)>,
}

pub fn quantize(isa: Isa, x: &[f32], columns: usize) -> Vec<Rounded> {
    let mut tokens = vec![Rounded::default(); x.len() / columns];
    let is_fine = KEEPS_EVERY_REMAINDER.get();
    pool::run_chunks(&mut tokens, task_rows(columns), |start, tokens| {
        for (x, out) in x[start * columns..].chunks_exact(columns).zip(tokens) {
            isa.run(Quantize { x: x.as_chunks().0, is_fine, out });
        }
    });
    tokens
}

struct Quantize<'a> {
    x: &'a [[f32; Group::LEN]],
    is_fine: bool,
    out: &'a mut Rounded,
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Rounded { groups, remainders } = self.out;
        groups.reserve_exact(self.x.len());
        for x in self.x {
            groups.push(round(s, x));
        }
        for index in if self.is_fine { (0..groups.len()).collect() } else { coarsest(groups) } {
            let (group, mut lost) = (&groups[index], self.x[index]);
            for (lost, code) in lost.iter_mut().zip(cast::<_, [i8; Group::LEN]>(group.quads)) {
                *lost -= group.scale * f32::from(code);
            }
            remainders.push((index, round(s, &lost)));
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
        Activations { quads: cast(s.low_bytes(ints)), scale, sum: sum * scale, half_sums }
    } else {
        Activations { scale: f32::NAN, ..Activations::zeroed() }
    }
}

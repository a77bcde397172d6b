//! Activations rounded to eight bits, for products with block-quantised weights.

use bytemuck::{Pod, Zeroable, cast};
use portfire_formats::blocks::Group;

use crate::pool;
use crate::rowwise::task_rows;
use crate::simd::{Isa, Kernel, LANES, ROUNDER, Simd};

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

pub fn quantize(isa: Isa, x: &[f32]) -> Vec<Activations> {
    let x = x.as_chunks().0;
    let mut groups = bytemuck::zeroed_vec(x.len());
    pool::run_chunks(&mut groups, task_rows(Group::LEN), |start, out| {
        isa.run(Quantize { x: &x[start..], out })
    });
    groups
}

struct Quantize<'a> {
    x: &'a [[f32; Group::LEN]],
    out: &'a mut [Activations],
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (x, out) in self.x.iter().zip(self.out) {
            let x: [S::Floats; Group::LEN / LANES] = cast(*x);
            let mut largest = s.splat(0.0);
            for x in x {
                largest = s.max(largest, cast(s.and(cast(x), s.splat_int(u32::MAX >> 1))));
            }
            // The floor keeps the inverse finite.
            let scale = (s.max_lane(largest) / 127.0).max(f32::MIN_POSITIVE);
            let inverse = s.splat(scale.recip());
            let (mut ints, mut codes) = ([s.splat_int(0); 4], x);
            for i in 0..x.len() {
                let rounded = s.mul_add(x[i], inverse, s.splat(ROUNDER));
                (ints[i], codes[i]) = (cast(rounded), s.add(rounded, s.splat(-ROUNDER)));
            }
            let halves = [s.sum_lanes(s.add(codes[0], codes[1])), s.sum_lanes(s.add(codes[2], codes[3]))];
            let sum = halves[0] + halves[1];
            *out = if sum.is_finite() {
                let half_sums = [halves[0] * scale, halves[1] * scale];
                Activations { quads: cast(s.low_bytes(ints)), scale, sum: sum * scale, half_sums }
            } else {
                Activations { scale: f32::NAN, ..Activations::zeroed() }
            };
        }
    }
}

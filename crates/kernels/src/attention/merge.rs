//! How decode attention splits a sequence's keys, and the kernel that merges the splits' results.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Batch, Cache, Heads, LOWEST, Pattern, Span, first_visible, sink_weight};
use crate::gpu::{Isa, cubes, slice, units};
use crate::vendor::exp2;

/// Units in a cube of decode attention, and so the keys that it takes in one step.
pub const UNITS: usize = 128;
/// Splits that a cube of `merge` reads side by side, for 32 dimensions.
const WAYS: usize = 8;

/// A graph fixes the number of splits, so each launch works out how many of them have keys.
#[derive(CubeType)]
pub struct Splitting {
    pub first_step: usize,
    pub end_step: usize,
    /// In each split.
    pub steps: usize,
    pub live: usize,
}

#[cube]
impl Splitting {
    pub fn new(position: usize, window: u32, splits: u32) -> Splitting {
        let (first_step, end_step) =
            (first_visible(position, window) / UNITS, (position + UNITS - 1) / UNITS);
        let count = (end_step - first_step).max(1);
        let steps = (count + splits as usize - 1) / splits as usize;
        Splitting { first_step, end_step, steps, live: (count + steps - 1) / steps }
    }
}

/// Softmax over some keys: the largest score, and the sums, relative to it, of the weights and of one
/// dimension of the weighted values.
#[derive(CubeType)]
pub struct Part {
    largest: f32,
    total: f32,
    sum: f32,
}

/// Parts for each `[span][query head][split]`.
#[derive(CubeLaunch, CubeType)]
pub struct Partials {
    weights: Box<[Vector<f32, Const<2>>]>,
    sums: Box<[f32]>,
}

#[cube]
impl Partials {
    pub fn store(&mut self, index: usize, column: usize, part: &Part, #[comptime] dim: usize) {
        self.sums[index * dim + column] = part.sum;
        if column == 0 {
            let mut weight = Vector::new(part.largest);
            weight.insert(1usize, part.total);
            self.weights[index] = weight;
        }
    }
}

/// The two buffers of `Partials`, each with its number of floats.
pub type Buffers = [(Handle, usize); 2];

pub fn buffers(cache: &Cache, batch: &Batch, splits: usize) -> Buffers {
    let parts = batch.shape.spans * cache.heads.query * splits;
    [2 * parts, parts * cache.heads.padded_dim()].map(|count| (cache.gpu.floats(count), count))
}

pub fn partials_argument(buffers: &Buffers) -> PartialsLaunch {
    let [weights, sums] = buffers.each_ref().map(|(handle, count)| slice::<f32>(handle, *count));
    PartialsLaunch::new(weights, sums)
}

/// Merges parts `first..first + count` of shared memory, whose sums are rows of `width`.
#[cube]
pub fn merge_shared(
    maxima: &[f32],
    totals: &[f32],
    sums: &[f32],
    first: usize,
    column: usize,
    #[comptime] count: usize,
    #[comptime] width: usize,
    #[comptime] isa: Isa,
) -> Part {
    let mut largest = maxima[first];
    #[unroll]
    for i in 1..count {
        largest = largest.max(maxima[first + i]);
    }
    let mut total = 0.0f32;
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..count {
        let decay = exp2(maxima[first + i] - largest, isa);
        total += totals[first + i] * decay;
        sum += sums[(first + i) * width + column] * decay;
    }
    Part { largest, total, sum }
}

pub fn launch(cache: &Cache, buffers: &Buffers, batch: &Batch, splits: usize, out: &Handle) {
    let (gpu, heads) = (&cache.gpu, cache.heads);
    let (grid, cube) = (cubes(heads.padded_dim() / 32, heads.query, batch.shape.spans), units(32 * WAYS));
    let out = slice::<f32>(out, batch.shape.rows * heads.query * heads.dim);
    let (partials, table, isa) = (partials_argument(buffers), batch.argument(), gpu.target.isa);
    // SAFETY: `buffers` has a part for each split, and only real dimensions are written.
    unsafe {
        merge_splits::launch_unchecked(
            &gpu.client,
            grid,
            cube,
            partials,
            table,
            cache.sinks_argument().into(),
            out,
            cache.window,
            splits as u32,
            heads,
            cache.pattern,
            isa,
        )
    };
}

#[cube(launch_unchecked)]
fn merge_splits(
    partials: &Partials,
    table: &[u32],
    sinks: &ComptimeOption<Box<[f32]>>,
    out: &mut [f32],
    window: u32,
    splits: u32,
    #[comptime] heads: Heads,
    #[comptime] pattern: Pattern,
    #[comptime] isa: Isa,
) {
    let mut sums = Shared::<[f32]>::new_slice(comptime!(32 * WAYS));
    let mut maxima = Shared::<[f32]>::new_slice(WAYS);
    let mut totals = Shared::<[f32]>::new_slice(WAYS);
    let span = Span::read(table, CUBE_POS_Z);
    if span.tokens != 1 {
        terminate!();
    }
    let head = CUBE_POS_Y as usize;
    let (way, lane) = (UNIT_POS as usize / 32, UNIT_POS as usize % 32);
    let column = CUBE_POS_X as usize * 32 + lane;

    let mut largest = f32::new(LOWEST);
    let mut total = 0.0f32;
    let mut sum = 0.0f32;
    for split in range_stepped(way, Splitting::new(span.cached(pattern), window, splits).live, WAYS) {
        let index = (CUBE_POS_Z as usize * heads.query + head) * splits as usize + split;
        let weight = partials.weights[index];
        let merged = largest.max(weight.extract(0usize));
        let (old, new) = (exp2(largest - merged, isa), exp2(weight.extract(0usize) - merged, isa));
        total = total * old + weight.extract(1usize) * new;
        sum = sum * old + partials.sums[index * comptime!(heads.padded_dim()) + column] * new;
        largest = merged;
    }
    sums[UNIT_POS as usize] = sum;
    if lane == 0 {
        maxima[way] = largest;
        totals[way] = total;
    }
    sync_cube();
    if way == 0 && column < heads.dim {
        let part = merge_shared(&maxima, &totals, &sums, 0, lane, WAYS, 32usize, isa);
        let total = part.total + sink_weight(sinks, head, part.largest, isa);
        out[(span.first_row * heads.query + head) * heads.dim + column] = part.sum / total;
    }
}

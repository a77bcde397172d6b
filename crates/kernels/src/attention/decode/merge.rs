//! How decode attention splits a sequence's keys, and merges the splits' results. The last cube to finish does that.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::attention::{Batch, Cache, HIDDEN, Heads, LOWEST, first_visible, sink_weight};
use crate::chunk::Floats;
use crate::gpu::slice;
use crate::target::Isa;
use crate::vendor::exp2;

/// One cube takes so many sooner than two could merge theirs.
const UNSPLIT_STEPS: usize = 2;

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
    pub fn new(position: usize, window: u32, splits: u32, #[comptime] keys: usize) -> Splitting {
        let (first_step, end_step) = (first_visible(position, window) / keys, (position + keys - 1) / keys);
        let count = (end_step - first_step).max(1);
        let steps = select(count <= UNSPLIT_STEPS, count, (count + splits as usize - 1) / splits as usize);
        Splitting { first_step, end_step, steps, live: (count + steps - 1) / steps }
    }
}

/// Softmax over some keys: the largest score, and the sums, relative to it, of the weights and of four
/// dimensions of the weighted values.
#[derive(CubeType)]
pub struct Part {
    pub largest: f32,
    pub total: f32,
    pub sums: Floats,
}

#[cube]
pub fn merged(parts: &Sequence<Part>, #[comptime] isa: Isa) -> Part {
    let mut largest = f32::new(LOWEST);
    #[unroll]
    for i in 0..parts.len() {
        largest = largest.max(parts.index(i).largest);
    }
    let mut total = 0.0f32;
    let mut sums = Floats::new(0.0f32);
    #[unroll]
    for i in 0..parts.len() {
        let part = parts.index(i);
        let decay = exp2(part.largest - largest, isa);
        total += part.total * decay;
        sums += part.sums * Floats::new(decay);
    }
    Part { largest, total, sums }
}

/// Where a cube's results go.
#[derive(CubeLaunch, CubeType)]
pub struct Merger {
    /// Parts for each `[span][query head][split]`.
    weights: Box<[Vector<f32, Const<2>>]>,
    sums: Box<[Floats]>,
    /// For the cubes that share some queries, how many have finished. The last one sets it back to 0.
    arrivals: Box<[Atomic<u32>]>,
    sinks: ComptimeOption<Box<[f32]>>,
    out: Box<[f32]>,
    #[cube(comptime)]
    heads: Heads,
    #[cube(comptime)]
    isa: Isa,
}

/// `groups` sets of cubes each have `splits`.
pub fn merger(cache: &Cache, batch: &Batch, [groups, splits]: [usize; 2], out: &Handle) -> MergerLaunch {
    let (gpu, heads) = (&cache.gpu, cache.heads);
    let parts = batch.shape.spans * heads.query * splits;
    let [weights, sums] =
        [2 * parts, parts * heads.padded_dim()].map(|count| slice::<f32>(&gpu.floats(count), count));
    let arrivals = slice::<u32>(&cache.arrivals, if splits > 1 { groups } else { 1 });
    let out = slice::<f32>(out, batch.shape.rows * heads.query * heads.dim);
    MergerLaunch::new(weights, sums, arrivals, cache.sinks_argument().into(), out, heads, gpu.target.isa)
}

#[cube]
impl Merger {
    /// Of a query head's first split.
    fn first_part(&self, head: usize) -> usize {
        (CUBE_POS_Z as usize * comptime!(self.heads.query) + head) * CUBE_COUNT_Y as usize
    }

    /// Keeps this cube's part for dimensions `4 * quad..4 * quad + 4` of a query head.
    pub fn keep(&mut self, head: usize, quad: usize, part: &Part) {
        let index = self.first_part(head) + CUBE_POS_Y as usize;
        self.sums[index * comptime!(self.heads.padded_dim() / 4) + quad] = part.sums;
        if quad == 0 {
            let mut weight = Vector::new(part.largest);
            weight.insert(1usize, part.total);
            self.weights[index] = weight;
        }
    }

    /// Whether the other `live` cubes have all kept their parts. The whole cube must make the call.
    pub fn is_last(&mut self, live: usize) -> bool {
        let mut earlier = Shared::<[u32]>::new_slice(1usize);
        sync_storage();
        if UNIT_POS == 0 {
            let count = &self.arrivals[(CUBE_POS_Z * CUBE_COUNT_X + CUBE_POS_X) as usize];
            let before = count.fetch_add(1u32);
            earlier[0] = before;
            if before as usize + 1 == live {
                count.store(0u32);
            }
        }
        sync_storage();
        earlier[0] as usize + 1 == live
    }

    pub fn of_splits(&self, head: usize, quad: usize, live: usize) -> Part {
        // Splits in flight. AMD's compiler would spill with more.
        let burst = comptime!(if self.isa == Isa::Nvidia { 8usize } else { 4 });
        let mut largest = f32::new(LOWEST);
        let mut total = 0.0f32;
        let mut sums = Floats::new(0.0f32);
        for first in range_stepped(0usize, live, burst) {
            let mut parts = Sequence::<Part>::new();
            parts.push(Part { largest, total, sums });
            #[unroll]
            for i in 0..burst {
                let index = self.first_part(head) + (first + i).min(live - 1);
                let weight = self.weights[index];
                parts.push(Part {
                    largest: select(first + i < live, weight.extract(0usize), HIDDEN),
                    total: weight.extract(1usize),
                    sums: self.sums[index * comptime!(self.heads.padded_dim() / 4) + quad],
                });
            }
            let part = merged(&parts, comptime!(self.isa));
            largest = part.largest;
            total = part.total;
            sums = part.sums;
        }
        Part { largest, total, sums }
    }

    /// Writes the output, from the part for all of the keys.
    pub fn finish(&mut self, row: usize, head: usize, quad: usize, part: &Part) {
        let heads = comptime!(self.heads);
        let total = part.total + sink_weight(&self.sinks, head, part.largest, comptime!(self.isa));
        let values = part.sums * Floats::new(1.0 / total);
        #[unroll]
        for e in 0..4usize {
            if comptime!(heads.dim == heads.padded_dim()) || 4 * quad + e < heads.dim {
                self.out[(row * heads.query + head) * heads.dim + 4 * quad + e] = values.extract(e);
            }
        }
    }
}

//! A step's two products: a lane scores one key in its strip of the head, and then sums a few dimensions of its team's
//! values.

use cubecl::prelude::*;

use super::config::DecodeConfig;
use crate::attention::PAGE;
use crate::attention::pages::{Reader, Side};
use crate::chunk::{Chunk, Eight, Floats, unpack};

/// This unit's chunks of a step's keys, or of its values.
#[derive(CubeType)]
pub struct Chunks {
    /// Where they are read ahead.
    held: Array<Chunk>,
    #[cube(comptime)]
    side: Side,
    #[cube(comptime)]
    config: DecodeConfig,
}

/// The first dimension of this unit's strip.
#[cube]
pub fn first_dim(#[comptime] config: DecodeConfig) -> usize {
    if comptime!(config.strips() > 1) {
        UNIT_POS as usize / config.keys * config.width
    } else {
        0usize.runtime()
    }
}

#[cube]
impl Chunks {
    pub fn new(#[comptime] side: Side, #[comptime] config: DecodeConfig) -> Chunks {
        Chunks {
            held: Array::new(comptime!(if config.reads_ahead() { config.width / 8 } else { 1 })),
            side,
            config,
        }
    }

    /// Of the page that starts at chunk `page`.
    pub fn read_ahead(&mut self, cache: &Reader, page: usize) {
        let (config, side) = comptime!((self.config, self.side));
        let each = comptime!(if side == Side::Keys { 1 } else { config.lane_dims() });
        #[unroll]
        for i in 0..comptime!(if config.reads_ahead() { config.width / 8 } else { 0 }) {
            self.held[i] = self.read(cache, page, i / each, i % each);
        }
    }

    /// A key's chunk number `run`; or of the team's run of eight values, the lane's dimension number `i`.
    fn read(&self, cache: &Reader, page: usize, run: usize, i: usize) -> Chunk {
        let (config, side) = comptime!((self.config, self.side));
        let (slot, team) = (UNIT_POS as usize % PAGE, comptime!(config.target.team));
        let at = if comptime!(side == Side::Keys) {
            (first_dim(config) / 8 + run) * PAGE + slot
        } else {
            (slot / team * comptime!(team / 8) + run) * comptime!(config.dim())
                + first_dim(config)
                + i * team
                + slot % team
        };
        cache.chunk(page + at, side, comptime!(config.target.isa))
    }

    /// The products of this lane's key with each of the `queries`, over its strip.
    pub fn scores(&self, cache: &Reader, page: usize, queries: &[f32], one: u32) -> Array<f32> {
        let config = comptime!(self.config);
        let (count, run, end) = comptime!((config.queries, config.run(), config.queries * config.dim()));
        let mut products = Array::<Floats>::new(count);
        #[unroll]
        for q in 0..count {
            products[q] = Floats::new(0.0f32);
        }
        if comptime!(config.reads_ahead()) {
            #[unroll]
            for i in 0..comptime!(config.width / 8) {
                add_products(&mut products, self.held[i], &queries[first_dim(config)..end], i, config);
            }
        } else {
            for first in range_stepped(0usize, one as usize * comptime!(config.width / 8), run) {
                #[unroll]
                for i in 0..run {
                    let key = self.read(cache, page, first + i, 0usize);
                    add_products(&mut products, key, &queries[first_dim(config) + 8 * first..end], i, config);
                }
            }
        }
        let mut scores = Array::<f32>::new(count);
        #[unroll]
        for q in 0..count {
            scores[q] = products[q].vector_sum();
        }
        scores
    }

    /// Adds the team's values to `sums`. Each lane has its key's `weights`, one for each query.
    pub fn add_to(&self, sums: &mut Array<f32>, cache: &Reader, page: usize, weights: &Array<f32>, one: u32) {
        let runs = comptime!(self.config.target.team / 8);
        if comptime!(self.config.reads_ahead()) {
            #[unroll]
            for run in 0..runs {
                self.add_run(sums, cache, page, weights, run);
            }
        } else {
            for run in 0..one as usize * runs {
                self.add_run(sums, cache, page, weights, run);
            }
        }
    }

    fn add_run(&self, sums: &mut Array<f32>, cache: &Reader, page: usize, weights: &Array<f32>, run: usize) {
        let config = comptime!(self.config);
        let (queries, lane_dims) = comptime!((config.queries, config.lane_dims()));
        let first_lane = UNIT_POS_PLANE - UNIT_POS % comptime!(config.target.team as u32) + 8 * run as u32;
        let mut run_weights = Sequence::<Eight>::new();
        #[unroll]
        for q in 0..queries {
            run_weights.push(from_eight_lanes(weights[q], first_lane));
        }
        #[unroll]
        for i in 0..lane_dims {
            let value = unpack(if comptime!(config.reads_ahead()) {
                self.held[run * lane_dims + i]
            } else {
                self.read(cache, page, run, i)
            });
            #[unroll]
            for q in 0..queries {
                sums[q * lane_dims + i] += value.dot(run_weights.index(q));
            }
        }
    }
}

/// `key` meets chunk number `chunk` of each query.
#[cube]
fn add_products(
    products: &mut Array<Floats>,
    key: Chunk,
    queries: &[f32],
    #[comptime] chunk: usize,
    #[comptime] config: DecodeConfig,
) {
    let key = unpack(key);
    #[unroll]
    for q in 0..comptime!(config.queries) {
        products[q] =
            key.add_products(&Eight::read(queries, comptime!(q * config.dim() + 8 * chunk)), products[q]);
    }
}

#[cube]
fn from_eight_lanes(value: f32, first_lane: u32) -> Eight {
    let mut values = Array::<f32>::new(8usize);
    #[unroll]
    for i in 0..8usize {
        values[i] = plane_shuffle(value, first_lane + i as u32);
    }
    Eight::read(values.as_slice(), 0usize)
}

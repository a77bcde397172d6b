//! The product for many tokens on Vulkan's matrix cores. Half a round of weights and of tokens is staged at a time,
//! while the next waits in registers.

use cubecl::cmma::Matrix;
use cubecl::prelude::*;
use half::f16;
use portfire_layout::{Layout, ROUND};

use super::block::{Rows, as_halves, load_block, new_blocks};
use super::gather::{Gather, Job, NO_SLOT, input_row};
use super::output::Output;
use super::slab::{Slab, write_slab};
use crate::chunk::Chunk;
use crate::fragment::{self, Fragments};
use crate::gpu::Gpu;
use crate::target::Target;
use crate::tuning::CooperativeTile;
use crate::vendor::follow_previous;

/// A row's or a token's chunks in half a round, and their distance, which is odd so as to part their banks.
const HALF: usize = 2 * ROUND;
const STRIDE: usize = HALF + 1;
/// Down a cube's rows.
const ROW_FRAGMENTS: usize = 8;

pub fn fits(gpu: &Gpu, tile: CooperativeTile) -> bool {
    gpu.fragments.is_some_and(|it| (ROW_FRAGMENTS + tile.tokens) * it.size * STRIDE * 16 <= gpu.shared_memory)
}

/// The tile for so few tokens.
pub fn narrow(tokens: usize, fragments: Fragments) -> CooperativeTile {
    CooperativeTile { tokens: tokens / fragments.size, plane_rows: 2, plane_tokens: 2 }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct CooperativeConfig {
    pub layout: Layout,
    pub fragments: Fragments,
    pub tile: CooperativeTile,
    pub is_gathered: bool,
}

impl CooperativeConfig {
    pub fn cube_rows(self) -> usize {
        ROW_FRAGMENTS * self.fragments.size
    }

    fn tokens(self) -> usize {
        self.tile.tokens * self.fragments.size
    }

    fn token_planes(self) -> usize {
        self.tile.tokens / self.tile.plane_tokens
    }

    pub fn planes(self) -> usize {
        self.token_planes() * ROW_FRAGMENTS / self.tile.plane_rows
    }

    pub fn units(self) -> usize {
        self.planes() * self.fragments.plane
    }

    /// The blocks of a round, and the tokens' chunks of half a round, that each unit stages.
    fn staged(self) -> (usize, usize) {
        (self.cube_rows() * ROUND / self.units(), self.tokens() * HALF / self.units())
    }

    /// One of each plane's fragments of tokens.
    fn slab(self) -> Slab {
        Slab { rows: self.cube_rows(), tokens: self.tokens() / self.tile.plane_tokens, units: self.units() }
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
pub fn cooperative_matrix(
    weights: &Rows,
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    out: &mut Output,
    tokens: u32,
    split_rounds: u32,
    #[comptime] config: CooperativeConfig,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (layout, size, slab, units) =
        comptime!((config.layout, config.fragments.size, config.slab(), config.units()));
    let (own_blocks, own_chunks) = comptime!(config.staged());
    // The weights' rows, and then the tokens.
    let mut shared = Shared::<[Chunk]>::new_slice(comptime!(
        ((config.cube_rows() + config.tokens()) * STRIDE).max(slab.chunks())
    ));
    let job = Job::of_tile(gather, tokens, comptime!(config.tokens()));
    if comptime!(config.is_gathered) {
        if job.slot == NO_SLOT {
            terminate!();
        }
    }
    let unit = UNIT_POS as usize;
    let first_round = (CUBE_POS_Z * split_rounds) as usize;
    let end_round = (first_round + split_rounds as usize).min(comptime!(layout.blocks / ROUND));
    let mut rows = Array::<usize>::new(own_blocks);
    let mut blocks = new_blocks(own_blocks, layout);
    #[unroll]
    for i in 0..own_blocks {
        let row = CUBE_POS_Y as usize * comptime!(config.cube_rows()) + (i * units + unit) / ROUND;
        rows[i] = (job.slot * weights.count) as usize + weights.place(row);
        load_block(weights, rows[i], first_round * ROUND + unit % ROUND, &mut blocks, i, layout);
    }
    let mut starts = Array::<usize>::new(own_chunks);
    let mut held = Array::<Chunk>::new(own_chunks);
    #[unroll]
    for i in 0..own_chunks {
        let token = input_row(gather, job.output_row(gather, (i * units + unit) / HALF));
        starts[i] = token * comptime!(4 * layout.blocks) + unit % HALF;
        held[i] = x[starts[i] + 2 * first_round * HALF];
    }

    let sums = fragment::zeros(comptime!(config.tile.plane_rows * config.tile.plane_tokens), size);
    for round in first_round..end_round {
        #[unroll]
        for half in 0..2usize {
            #[unroll]
            for i in 0..comptime!(2 * own_blocks) {
                let at = (comptime!(i / 2 * units) + unit) / ROUND * STRIDE
                    + comptime!(i % 2 * ROUND)
                    + unit % ROUND;
                shared[at] = as_halves(
                    &blocks,
                    comptime!(i / 2),
                    comptime!(2 * half + i % 2),
                    layout,
                    comptime!(target.isa),
                );
            }
            #[unroll]
            for i in 0..own_chunks {
                shared[(comptime!(config.cube_rows()) + (i * units + unit) / HALF) * STRIDE + unit % HALF] =
                    held[i];
            }
            sync_cube();
            let next = (2 * round + half + 1).min(2 * end_round - 1);
            #[unroll]
            for i in 0..own_chunks {
                held[i] = x[starts[i] + next * HALF];
            }
            #[unroll]
            for i in 0..comptime!(half * own_blocks) {
                load_block(weights, rows[i], next / 2 * ROUND + unit % ROUND, &mut blocks, i, layout);
            }
            if fragment::own_plane() < comptime!(config.planes()) {
                multiply(&shared, &sums, config);
            }
            sync_cube();
        }
    }

    #[unroll]
    for part in 0..comptime!(config.tile.plane_tokens) {
        if fragment::own_plane() < comptime!(config.planes()) {
            let (row, token) = plane_origin(config);
            #[unroll]
            for r in 0..comptime!(config.tile.plane_rows) {
                let at = (row + comptime!(r * size)) * comptime!(slab.stride()) + token / 4;
                let own = sums.index(comptime!(r * config.tile.plane_tokens + part));
                fragment::store_sums(own, &mut shared, at, comptime!(slab.stride()));
            }
        }
        sync_cube();
        write_slab(
            &shared,
            comptime!(part * slab.tokens),
            gather,
            &job,
            out,
            tokens as usize,
            weights.count as usize,
            slab,
        );
        sync_cube();
    }
}

/// This plane's first row, and its first token in each slab.
#[cube]
fn plane_origin(#[comptime] config: CooperativeConfig) -> (usize, usize) {
    let (plane, across, size) =
        (fragment::own_plane(), comptime!(config.token_planes()), comptime!(config.fragments.size));
    (plane / across * comptime!(config.tile.plane_rows * size), plane % across * size)
}

#[cube]
fn multiply(shared: &[Chunk], sums: &Sequence<Matrix<f32>>, #[comptime] config: CooperativeConfig) {
    let (size, chunks) = comptime!((config.fragments.size, config.fragments.chunks()));
    let (row, token) = plane_origin(config);
    // A real loop for small fragments, which only software adapters have: they compile slowly.
    #[unroll(chunks > 1)]
    for step in 0..comptime!(HALF / chunks) {
        let mut right = Sequence::<Matrix<f16>>::new();
        #[unroll]
        for part in 0..comptime!(config.tile.plane_tokens) {
            let first = token + comptime!(config.cube_rows() + part * config.slab().tokens);
            right.push(fragment::right(shared, first * STRIDE + step * chunks, STRIDE, size));
        }
        #[unroll]
        for r in 0..comptime!(config.tile.plane_rows) {
            let left =
                fragment::left(shared, (row + comptime!(r * size)) * STRIDE + step * chunks, STRIDE, size);
            #[unroll]
            for part in 0..comptime!(config.tile.plane_tokens) {
                fragment::add_product(
                    sums.index(comptime!(r * config.tile.plane_tokens + part)),
                    &left,
                    right.index(part),
                );
            }
        }
    }
}

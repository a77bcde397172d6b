//! The product for many tokens on Hopper. `tiled.rs` is the portable form.
//!
//! Each lane loads its own weights a pass of rounds ahead, and dequantises half a round while the other half is being
//! multiplied. The tokens lie in global memory as shared memory wants them, so two plain copies bring a round.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::{Layout, ROUND};

use super::block::{Rows, as_halves, load_block, loaded_words, new_blocks};
use super::output::{Destination, Output, arity};
use super::part::Part;
use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::own_team;
use crate::tile::{self, Form, LANES, Shape, Sums};
use crate::tuning::WarpgroupTile;
use crate::vendor::ring::{Ring, RingShape};
use crate::vendor::warpgroup::{self, Operand, await_earlier_products, settle, start_product};
use crate::vendor::{await_previous, release_next};

const MAX_SPLITS: usize = 16;

/// How one product is shared out.
#[derive(Clone, Copy)]
pub struct Partition {
    config: WarpgroupConfig,
    split_rounds: usize,
}

impl Partition {
    /// `None` where the card has no warpgroups.
    pub fn quickest(gpu: &Gpu, part: &Part, tokens: usize) -> Option<Self> {
        let partitions = |&tile: &WarpgroupTile| {
            let config = WarpgroupConfig::new(gpu.target, tile, part.layout);
            let split = move |splits| config.rounds().div_ceil(splits).next_multiple_of(config.depth);
            (1..=MAX_SPLITS).map(move |splits| Self { config, split_rounds: split(splits) })
        };
        gpu.tuning
            .warpgroups
            .iter()
            .flat_map(partitions)
            .min_by_key(|it| it.nanoseconds(gpu, part.rows, tokens))
    }

    pub fn tile_tokens(self) -> usize {
        self.config.tile.tokens
    }

    fn splits(self) -> usize {
        self.config.rounds().div_ceil(self.split_rounds)
    }

    /// Fitted to an H200's times, which it gives to within about a tenth.
    fn nanoseconds(self, gpu: &Gpu, rows: usize, tokens: usize) -> usize {
        let (WarpgroupTile { tokens: columns, groups, .. }, splits) = (self.config.tile, self.splits());
        let cubes = tokens.div_ceil(columns) * rows.div_ceil(self.config.cube_rows()) * splits;
        let reading = warpgroup::ROWS * self.config.layout.row_bytes() / self.config.rounds() / 45;
        let round = 150 + groups * reading.max(165 + 7 * columns / 4);
        let cube = self.split_rounds * round + 1000 + 10 * groups * columns;
        let sum = if splits > 1 { 1500 + splits * tokens * rows / 350 } else { 0 };
        cubes.div_ceil(gpu.cores) * cube + sum
    }
}

/// `x` is swizzled, with `room` for whole tiles of tokens.
pub fn launch(gpu: &Gpu, partition: Partition, part: &Part, x: &Handle, room: usize, out: Destination) {
    let (config, tokens, splits) = (partition.config, out.tokens, partition.splits());
    let grid = cubes(tokens.div_ceil(config.tile.tokens), part.rows.div_ceil(config.cube_rows()), splits);
    assert!(tokens.next_multiple_of(config.tile.tokens) <= room);
    let (x, cube) = (slice::<u32>(x, room * part.layout.blocks * 16), units(config.ring().planes * LANES));
    let [tokens, room, rounds] = [tokens, room, partition.split_rounds].map(|count| count as u32);
    out.in_splits(gpu, splits, part.rows, |out| {
        let (weights, out) = (part.streamed(out.gate.is_some(), gpu), out.argument());
        // SAFETY: rows are clamped for reading, a split has whole passes of rounds, `x` holds whole tiles, and only
        // real rows and tokens are written, in a layer of `out` for each split.
        unsafe { launch!(gpu, warpgroup_matrix, grid, cube, weights, x, out, tokens, room, rounds, config) };
    });
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct WarpgroupConfig {
    layout: Layout,
    target: Target,
    tile: WarpgroupTile,
    /// Rounds in a pass, whose weights are in flight together. It divides a row's.
    depth: usize,
}

impl WarpgroupConfig {
    fn new(target: Target, tile: WarpgroupTile, layout: Layout) -> Self {
        let has_pairs = (layout.blocks / ROUND).is_multiple_of(2);
        let depth = if has_pairs && 4 * loaded_words(layout) <= tile.words { 2 } else { 1 };
        Self { layout, target, tile: WarpgroupTile { ..tile }, depth }
    }

    fn rounds(self) -> usize {
        self.layout.blocks / ROUND
    }

    fn cube_rows(self) -> usize {
        self.tile.groups * warpgroup::ROWS
    }

    /// The tile's chunks for half a round.
    fn half_chunks(self) -> usize {
        8 * self.tile.tokens
    }

    fn ring(self) -> RingShape {
        let planes = self.tile.groups * warpgroup::PLANES;
        RingShape { stages: self.tile.stages, stage_bytes: 2 * 16 * self.half_chunks(), planes }
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn warpgroup_matrix(
    weights: &Rows,
    x: &[Chunk],
    out: &mut Output,
    tokens: u32,
    room: u32,
    split_rounds: u32,
    #[comptime] config: WarpgroupConfig,
) {
    let (layout, depth, stages) = comptime!((config.layout, config.depth, config.tile.stages));
    let (form, arity) = comptime!((Form::of_warpgroup(), arity(out.gate)));
    release_next(comptime!(config.target));
    let first_round = (CUBE_POS_Z * split_rounds) as usize;
    let turns = (split_rounds as usize).min(comptime!(config.rounds()) - first_round);
    let first_block = first_round * ROUND + tile::chunk_part(form);
    // A gate wants both rows of a column in one lane.
    let row = CUBE_POS_Y as usize * comptime!(config.cube_rows())
        + own_team(comptime!(config.target)) * 16
        + tile::first_row(form) * arity;
    let ring = Ring::new(comptime!(config.ring()));
    let mut blocks = new_blocks(comptime!(2 * depth), layout);
    load_pass(weights, row, first_block, &mut blocks, arity, config);
    await_previous(comptime!(config.target));
    if UNIT_POS == 0 {
        for turn in 0..turns.min(stages) {
            bring(&ring, x, room as usize, first_round, turn, config);
        }
    }
    sync_plane();

    let mut sums = Sums::zeros(comptime!(Shape::of_warpgroup(config.tile.tokens)));
    settle(&mut sums);
    for pass in 0..turns / depth {
        let current = weights.set_aside(&blocks, comptime!(2 * depth), layout);
        if (pass + 1) * depth < turns {
            load_pass(
                weights,
                row,
                first_block + (pass + 1) * comptime!(depth * ROUND),
                &mut blocks,
                arity,
                config,
            );
        }
        #[unroll]
        for slot in 0..depth {
            let turn = pass * depth + slot;
            let left = half_round(weights, &current, slot, 0usize, config);
            ring.await_full(turn);
            start_product(&mut sums, &left, ring.address(turn), Operand::Swizzled);
            await_earlier_products();
            if turn > 0 {
                ring.release(turn - 1);
            }
            sync_plane();

            let left = half_round(weights, &current, slot, 1usize, config);
            let address = ring.address(turn) + comptime!(16 * config.half_chunks() as u32);
            start_product(&mut sums, &left, address, Operand::Swizzled);
            await_earlier_products();
            if UNIT_POS == 0 && turn > 0 && turn + stages <= turns {
                bring(&ring, x, room as usize, first_round, turn + stages - 1, config);
            }
            sync_plane();
        }
    }
    settle(&mut sums);
    store(&mut sums, out, row, weights.count as usize, tokens as usize);
}

#[cube]
fn load_pass(
    weights: &Rows,
    first_row: usize,
    first_block: usize,
    blocks: &mut Array<u32>,
    #[comptime] arity: usize,
    #[comptime] config: WarpgroupConfig,
) {
    #[unroll]
    for slot in 0..comptime!(2 * config.depth) {
        let row = weights.place(first_row + comptime!(slot % 2 * if arity == 2 { 1 } else { 8 }));
        load_block(
            weights,
            row,
            first_block + comptime!(slot / 2 * ROUND),
            blocks,
            slot,
            comptime!(config.layout),
        );
    }
}

#[cube]
fn bring(
    ring: &Ring,
    x: &[Chunk],
    room: usize,
    first_round: usize,
    turn: usize,
    #[comptime] config: WarpgroupConfig,
) {
    let count = comptime!(config.half_chunks());
    ring.await_room(turn);
    #[unroll]
    for half in 0..2usize {
        let from = (2 * (first_round + turn) + half) * room * 8 + CUBE_POS_X as usize * count;
        ring.copy(turn, x, from, half * count, count);
    }
}

#[cube]
fn half_round(
    weights: &Rows,
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] config: WarpgroupConfig,
) -> Sequence<Chunk> {
    let mut left = Sequence::<Chunk>::new();
    #[unroll]
    for i in 0..4usize {
        let (block, chunk) = comptime!((2 * slot + i % 2, 2 * half + i / 2));
        let halves = as_halves(blocks, block, chunk, comptime!(config.layout), comptime!(config.target.isa));
        left.push(if comptime!(config.layout.is_dense()) { weights.set_chunk_aside(halves) } else { halves });
    }
    left
}

#[cube]
fn store(sums: &mut Sums, out: &mut Output, row: usize, rows: usize, tokens: usize) {
    let (shape, arity) = comptime!((sums.shape, arity(out.gate)));
    let first_token =
        CUBE_POS_X as usize * comptime!(shape.columns()) + tile::first_column(comptime!(shape.form));
    let columns = comptime!(2 / arity);
    #[unroll]
    for i in 0..comptime!(shape.row_sums() * columns) {
        let (index, r) = comptime!((i / columns, i % columns));
        let token = (first_token + comptime!(shape.form.column_offset(index))).min(tokens - 1);
        let factor = out.factor(token);
        let value = out.joined(sums.get(r, index) * factor, sums.get(1usize, index) * factor);
        sums.set(r, index, value + out.addend(token, (row + comptime!(8 * r)).min(rows - 1)));
    }
    // Or each store would wait for its own loads.
    settle(sums);
    #[unroll]
    for i in 0..comptime!(shape.row_sums() * columns) {
        let (index, r) = comptime!((i / columns, i % columns));
        let (token, row) = (first_token + comptime!(shape.form.column_offset(index)), row + comptime!(8 * r));
        if token < tokens && row < rows {
            out.store(CUBE_POS_Z as usize * tokens + token, row / arity, sums.get(r, index));
        }
    }
}

//! The product for a few tokens, on matrix cores. Like that for one, it should wait on memory alone.
//!
//! A cube takes a few rows at a time, and its planes share out their blocks, so that no second kernel has to add up
//! parts. Weights and tokens both go straight to registers, a pass of blocks ahead of their use.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::{Layout, ROUND};

use super::block::{Rows, as_halves, load_block_below, loaded_words, new_blocks};
use super::output::{Destination, Output, arity};
use super::part::Part;
use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::strip::{StripShape, StripSums};
use crate::target::Target;
use crate::tile::{self, Form, LANES};
use crate::tuning::StripTile;
use crate::vendor::{await_previous, compute_now, release_next};

const MAX_TOKENS: usize = 16;
const FEWEST_LANE_ROWS: usize = 2;

/// `None` where the tokens are too many, or a part has less than one tile of rows.
pub fn tile_for(gpu: &Gpu, parts: &[Part], tokens: usize) -> Option<StripTile> {
    let has_tile = |part: &Part| part.rows >= FEWEST_LANE_ROWS * Form::of(gpu.target.isa).row_step;
    gpu.tuning.strip.filter(|_| tokens <= MAX_TOKENS && parts.iter().all(has_tile))
}

/// `x` is in `Order::Strips`, with no room to spare.
pub fn launch(gpu: &Gpu, tile: StripTile, part: &Part, x: &Handle, out: Destination) {
    let config = FewConfig::new(gpu, tile, part, out.tokens);
    let cubes_per_core = (tile.planes_per_core / config.shape.strips / config.planes).max(1);
    let count = part.rows.div_ceil(config.cube_rows()).min(gpu.cores * cubes_per_core);
    let (grid, cube) = (cubes(count, 1, 1), units(config.units()));
    let (weights, x) =
        (part.streamed(out.gate.is_some(), gpu), slice::<u32>(x, out.tokens * part.layout.blocks * 16));
    assert!(part.rows >= config.cube_rows());
    // SAFETY: tiles, blocks and tokens are clamped for reading, and only real ones are written.
    unsafe { launch!(gpu, matrix_strips, grid, cube, weights, x, out.argument(), out.tokens as u32, config) };
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct FewConfig {
    layout: Layout,
    target: Target,
    shape: StripShape,
    planes: usize,
    /// Over a cube's rows. In each, a lane has `slots` blocks of each of its rows.
    passes: usize,
    slots: usize,
}

impl FewConfig {
    fn new(gpu: &Gpu, tile: StripTile, part: &Part, tokens: usize) -> Self {
        let (target, layout, form) = (gpu.target, part.layout, Form::of(gpu.target.isa));
        // A matrix of few rows fills the card only with shorter cubes, and then with more planes in each.
        let cubes = |rows| part.rows.div_ceil(rows * form.row_step);
        let rows =
            if 2 * cubes(tile.lane_rows) <= gpu.cores.max(2) { FEWEST_LANE_ROWS } else { tile.lane_rows };
        let shape = StripShape { form, rows, strips: tokens.div_ceil(form.row_step) };
        let steps = layout.blocks / form.share;
        let planes = if cubes(rows) <= gpu.cores { tile.planes_per_core / shape.strips } else { tile.planes };
        let planes = planes.min(steps.next_power_of_two());
        let most = (tile.words / (shape.rows * loaded_words(layout) + 16 * shape.strips)).max(1);
        let passes = steps.div_ceil(planes * most);
        Self { layout, target, shape, planes, passes, slots: steps.div_ceil(planes * passes) }
    }

    fn units(self) -> usize {
        self.planes * LANES
    }

    fn cube_rows(self) -> usize {
        self.shape.rows * self.shape.form.row_step
    }

    /// Between the columns of a plane's sums in shared memory, padded to part their banks.
    fn stride(self) -> usize {
        self.cube_rows() + 4
    }

    fn is_ragged(self) -> bool {
        self.passes * self.planes * self.slots * self.shape.form.share > self.layout.blocks
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn matrix_strips(weights: &Rows, x: &[Chunk], out: &mut Output, tokens: u32, #[comptime] config: FewConfig) {
    let (shape, passes, slots) = comptime!((config.shape, config.passes, config.slots));
    let (cube_rows, plane_sums) = comptime!((config.cube_rows(), shape.columns() * config.stride()));
    let mut parts = Shared::<[f32]>::new_slice(comptime!(config.planes * plane_sums));
    release_next(comptime!(config.target));
    let (count, stride) = (weights.count as usize, CUBE_COUNT_X as usize * cube_rows);
    let mut blocks = new_blocks(comptime!(slots * shape.rows), comptime!(config.layout));
    let mut held = Array::<Chunk>::new(comptime!(slots * shape.strips * 4));
    load_weights(weights, CUBE_POS_X as usize * cube_rows, 0, &mut blocks, config);
    await_previous(comptime!(config.target));
    load_tokens(x, tokens as usize, 0, &mut held, config);

    for row in range_stepped(CUBE_POS_X as usize * cube_rows, count, stride) {
        let outcomes = own_outcomes(&*out, row, count, tokens as usize, config);
        let mut sums = StripSums::zeros(shape);
        for pass in 0..passes {
            let current = weights.set_aside(&blocks, comptime!(slots * shape.rows), comptime!(config.layout));
            let mut chunks = Sequence::<Chunk>::new();
            #[unroll]
            for i in 0..comptime!(slots * shape.strips * 4) {
                chunks.push(if comptime!(passes > 1) { weights.set_chunk_aside(held[i]) } else { held[i] });
            }
            let (next_row, next_pass) = (select(pass + 1 == passes, row + stride, row), (pass + 1) % passes);
            if next_row < count {
                load_weights(weights, next_row, next_pass, &mut blocks, config);
                if comptime!(passes > 1) {
                    load_tokens(x, tokens as usize, next_pass, &mut held, config);
                }
            }
            #[unroll]
            for slot in 0..slots {
                add_slot(&current, &chunks, pass, &mut sums, slot, config);
            }
        }
        let own = UNIT_POS as usize / LANES * plane_sums + tile::first_row(comptime!(shape.form));
        sums.store(&mut parts, own, comptime!(config.stride()));
        sync_cube();
        store(&parts, &outcomes, out, config);
        sync_cube();
    }
}

/// The last tile of rows reaches back into the one before, so that a lane's rows always lie evenly apart.
#[cube]
fn whole_tile(first_row: usize, rows: usize, #[comptime] config: FewConfig) -> usize {
    first_row.min(rows - comptime!(config.cube_rows()))
}

/// This lane's block, and whether the row has it. If not, the row's last stands in.
#[cube]
fn own_block(pass: usize, #[comptime] slot: usize, #[comptime] config: FewConfig) -> (usize, bool) {
    let (form, blocks) = comptime!((config.shape.form, config.layout.blocks));
    let step = (pass * config.planes + UNIT_POS as usize / LANES) * config.slots + slot;
    let block = step * form.share + tile::chunk_part(form);
    let is_real = block < blocks || comptime!(!config.is_ragged());
    (select(is_real, block, blocks - 1), is_real)
}

#[cube]
fn load_weights(
    weights: &Rows,
    first_row: usize,
    pass: usize,
    blocks: &mut Array<u32>,
    #[comptime] config: FewConfig,
) {
    let (form, rows) = comptime!((config.shape.form, config.shape.rows));
    let row = weights.place(whole_tile(first_row, weights.count as usize, config) + tile::first_row(form));
    let step = comptime!(if weights.is_paired { form.row_step / 2 } else { form.row_step });
    #[unroll]
    for i in 0..comptime!(config.slots * rows) {
        let (block, _) = own_block(pass, comptime!(i / rows), config);
        load_block_below(
            weights,
            row,
            comptime!(i % rows * step),
            block,
            blocks,
            i,
            comptime!(config.layout),
        );
    }
}

/// As `[slot][strip][4]`.
#[cube]
fn load_tokens(
    x: &[Chunk],
    tokens: usize,
    pass: usize,
    held: &mut Array<Chunk>,
    #[comptime] config: FewConfig,
) {
    let shape = comptime!(config.shape);
    #[unroll]
    for i in 0..comptime!(config.slots * shape.strips * 4) {
        let (block, _) = own_block(pass, comptime!(i / 4 / shape.strips), config);
        let token =
            tile::first_row(comptime!(shape.form)) + comptime!(i / 4 % shape.strips * shape.strip_columns());
        let chunk = block / ROUND * comptime!(4 * ROUND) + comptime!(i % 4 * ROUND);
        held[i] = x[chunk * tokens + token.min(tokens - 1) * ROUND + block % ROUND];
    }
}

#[cube]
fn add_slot(
    blocks: &Array<u32>,
    held: &Sequence<Chunk>,
    pass: usize,
    sums: &mut StripSums,
    #[comptime] slot: usize,
    #[comptime] config: FewConfig,
) {
    let (shape, depth, isa) = comptime!((config.shape, config.shape.form.depth, config.target.isa));
    // Rows end with a round, so a plane's lanes agree.
    let (_, is_real) = own_block(pass, slot, config);
    if is_real {
        #[unroll]
        for step in 0..comptime!(4 / depth) {
            let mut left = Sequence::<Chunk>::new();
            let mut right = Sequence::<Chunk>::new();
            #[unroll]
            for i in 0..comptime!(shape.rows * depth) {
                let (block, chunk) = comptime!((slot * shape.rows + i / depth, step * depth + i % depth));
                left.push(as_halves(blocks, block, chunk, comptime!(config.layout), isa));
            }
            #[unroll]
            for i in 0..comptime!(shape.strips * depth) {
                right.push(
                    *held.index(comptime!(4 * (slot * shape.strips + i / depth) + step * depth + i % depth)),
                );
            }
            sums.multiply(&left, &right);
        }
    }
}

/// A value that this unit will store, with its operands, which it asks for ahead of the sums.
#[derive(CubeType)]
struct Outcome {
    is_real: bool,
    token: usize,
    column: usize,
    /// Of its first row's sum, among a plane's.
    place: usize,
    factor: f32,
    addend: f32,
}

#[cube]
fn own_outcomes(
    out: &Output,
    first_row: usize,
    rows: usize,
    tokens: usize,
    #[comptime] config: FewConfig,
) -> Sequence<Outcome> {
    let arity = comptime!(arity(out.gate));
    let (columns, units) = comptime!((config.cube_rows() / arity, config.units()));
    let mut outcomes = Sequence::<Outcome>::new();
    #[unroll]
    for turn in 0..comptime!((columns * config.shape.columns()).div_ceil(units)) {
        let i = turn * units + UNIT_POS as usize;
        let (token, row) = ((i / columns).min(tokens - 1), i % columns * arity);
        let own_row = whole_tile(first_row, rows, config) + row;
        let column = own_row / arity;
        outcomes.push(Outcome {
            is_real: i / columns < tokens && own_row >= first_row,
            token,
            column,
            place: token * comptime!(config.stride()) + row,
            factor: out.factor(token),
            addend: out.addend(token, column),
        });
    }
    outcomes
}

#[cube]
fn store(parts: &[f32], outcomes: &Sequence<Outcome>, out: &mut Output, #[comptime] config: FewConfig) {
    let arity = comptime!(arity(out.gate));
    #[unroll]
    for turn in 0..outcomes.len() {
        let outcome = outcomes.index(turn);
        let mut first = 0.0f32;
        let mut last = 0.0f32;
        #[unroll]
        for plane in 0..comptime!(config.planes) {
            let at = outcome.place + comptime!(plane * config.shape.columns() * config.stride());
            first += parts[at];
            last += parts[at + comptime!(arity - 1)];
        }
        let value = out.joined(first * outcome.factor, last * outcome.factor) + outcome.addend;
        compute_now(value, comptime!(config.target));
        if outcome.is_real {
            out.store(outcome.token, outcome.column, value);
        }
    }
}

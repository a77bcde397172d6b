//! The product for a token or two and quantised weights, with no kernel ahead of it to encode them.
//!
//! A cube or two stay on each multiprocessor. Each asks for its first weights, encodes the tokens into shared memory
//! while they come, and then its teams go down the rows, asking for each pass of blocks once they have used the last.

use cubecl::prelude::*;
use portfire_layout::{BLOCK, Layout};

use super::block::{Rows, load_block, loaded_words, new_blocks};
use super::dot::quantized_dot;
use super::encode::{Encoding, store_bytes};
use super::input::{Input, Moments, Source, load, moments, transformed};
use super::output::{Destination, Output, arity};
use super::part::Part;
use crate::chunk::{Chunk, filled};
use crate::gpu::{Gpu, cubes, launch, units};
use crate::target::Target;
use crate::team::{Fold, across_cube_once, across_team, own_team};
use crate::tuning::ResidentTile;
use crate::vendor::{await_previous, release_next};

const MAX_ROWS: usize = 4;
const MAX_COLUMNS: usize = 32_768;

/// `None` where the tokens are too many or too long.
pub fn tile_for(gpu: &Gpu, layout: Layout, tokens: usize) -> Option<ResidentTile> {
    let tile = (*gpu.tuning.resident.get(tokens - 1)?)?;
    let fits = 16 * (tokens * token_chunks(layout) + tile.units) <= gpu.shared_memory;
    (fits && layout.blocks * BLOCK <= MAX_COLUMNS && !layout.is_dense()).then_some(tile)
}

fn token_chunks(layout: Layout) -> usize {
    layout.blocks * Encoding::Bytes.chunks_per_block()
}

pub fn launch(gpu: &Gpu, tile: ResidentTile, part: &Part, input: Input, out: Destination) {
    let config = ResidentConfig::new(gpu.target, tile, part.layout, out.tokens, out.arity());
    // A cube is worth its encoding only if a fair share of its teams have rows.
    let count =
        part.rows.div_ceil(config.rows * config.teams().div_ceil(4)).min(gpu.cores * tile.cubes_per_core);
    let (weights, (vector, source)) = (part.streamed(out.gate.is_some(), gpu), input.source());
    let (grid, cube) = (cubes(count, 1, 1), units(tile.units));
    // SAFETY: rows and blocks are clamped for reading, and only real rows are written.
    unsafe { launch!(gpu, resident_vector, grid, cube, vector, weights, source, out.argument(), config) };
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct ResidentConfig {
    layout: Layout,
    target: Target,
    units: usize,
    tokens: usize,
    /// That a team takes together.
    rows: usize,
    /// Over those rows. In each, a lane has `steps` blocks of each row.
    passes: usize,
    steps: usize,
}

impl ResidentConfig {
    fn new(target: Target, tile: ResidentTile, layout: Layout, tokens: usize, arity: usize) -> Self {
        let (row_steps, slots) = (layout.blocks.div_ceil(target.team), tile.words / loaded_words(layout));
        // More tokens mean more of shared memory to read for each weight: spread that over more rows.
        let rows = (slots / row_steps / arity * arity).clamp(arity.max(tokens.min(2)), MAX_ROWS);
        let passes = row_steps.div_ceil((slots / rows).max(1));
        Self { layout, target, units: tile.units, tokens, rows, passes, steps: row_steps.div_ceil(passes) }
    }

    fn teams(self) -> usize {
        self.units / self.target.team
    }

    fn is_ragged(self) -> bool {
        self.passes * self.steps * self.target.team > self.layout.blocks
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn resident_vector<N: Size>(
    weights: &Rows,
    source: &Source<N>,
    out: &mut Output,
    #[comptime] config: ResidentConfig,
) {
    let (layout, target, rows, passes) =
        comptime!((config.layout, config.target, config.rows, config.passes));
    let mut x = Shared::<[Chunk]>::new_slice(comptime!(config.tokens * token_chunks(layout)));
    release_next(target);
    let count = weights.count as usize;
    let first_row = (own_team(target) * CUBE_COUNT_X as usize + CUBE_POS_X as usize) * rows;
    let stride = CUBE_COUNT_X as usize * comptime!(config.teams() * rows);
    let mut blocks = new_blocks(comptime!(config.steps * rows), layout);
    if first_row < count {
        load_pass(weights, first_row, 0, &mut blocks, config);
    }
    await_previous(target);
    let factors = encode(source, &mut x, config);

    let (arity, outputs) = comptime!((arity(out.gate), config.tokens * rows));
    for row in range_stepped(first_row, count, stride) {
        let mut addends = Array::<f32>::new(outputs);
        #[unroll]
        for i in 0..outputs {
            addends[i] = out.addend(comptime!(i / rows), (row + comptime!(i % rows)).min(count - 1));
        }
        let mut sums = filled(outputs, 0.0);
        for pass in 0..passes {
            add_pass(&blocks, &x, pass, &mut sums, config);
            let next_row = select(pass + 1 == passes, row + stride, row);
            if next_row < count {
                load_pass(weights, next_row, (pass + 1) % passes, &mut blocks, config);
            }
        }
        #[unroll]
        for i in 0..outputs {
            sums[i] = across_team(sums[i], comptime!(target.team), Fold::Sum) * factors[comptime!(i / rows)];
        }
        #[unroll]
        for column in 0..comptime!(outputs / arity) {
            let i = comptime!(column * arity);
            let (value, row) =
                (out.joined(sums[i], sums[comptime!(i + arity - 1)]) + addends[i], row + comptime!(i % rows));
            if UNIT_POS as usize % target.team == 0 && row < count {
                out.store(comptime!(i / rows), row / arity, value);
            }
        }
    }
}

/// Gives what each token's sums are still to be multiplied by.
#[cube]
fn encode<N: Size>(source: &Source<N>, x: &mut [Chunk], #[comptime] config: ResidentConfig) -> Array<f32> {
    let (tokens, only_scales) = (comptime!(config.tokens), source.only_scales());
    let mut factors = filled(tokens, 1.0);
    let mut squares = Array::<f32>::new(tokens);
    #[unroll]
    for token in 0..tokens {
        squares[token] = encode_token(source, token, x, config);
    }
    if comptime!(only_scales) {
        // Its barrier also publishes the tokens.
        #[unroll]
        for token in 0..tokens {
            let (units, team) = comptime!((config.units, config.target.team));
            factors[token] = source.scale(across_cube_once(squares[token], units, team, Fold::Sum));
        }
    } else {
        sync_cube();
    }
    factors
}

/// Gives this unit's share of the token's squares.
#[cube]
fn encode_token<N: Size>(
    source: &Source<N>,
    token: usize,
    x: &mut [Chunk],
    #[comptime] config: ResidentConfig,
) -> f32 {
    let (blocks, units) = comptime!((config.layout.blocks, config.units));
    let (turns, only_scales) = (comptime!((4 * blocks).div_ceil(units)), source.only_scales());
    let mut loaded = Sequence::<Sequence<Vector<f32, N>>>::new();
    #[unroll]
    for turn in 0..turns {
        loaded.push(load(source, token, turn * units + UNIT_POS as usize));
    }
    let moments = if comptime!(only_scales) {
        Moments { mean: 0.0f32.runtime(), scale: 1.0f32.runtime() }
    } else {
        moments(source, token, units, comptime!(config.target.team))
    };
    let mut squares = 0.0f32;
    #[unroll]
    for turn in 0..turns {
        let (chunk, row) = (turn * units + UNIT_POS as usize, token * comptime!(token_chunks(config.layout)));
        squares += source.squares(chunk, loaded.index(turn));
        let values = transformed(source, chunk, loaded.index(turn), &moments);
        store_bytes(&values, chunk, x, row, blocks, comptime!(config.target.isa));
    }
    squares
}

/// This lane's block in a step of a pass, and whether the row has it. If not, the row's last stands in.
#[cube]
fn own_block(pass: usize, #[comptime] step: usize, #[comptime] config: ResidentConfig) -> (usize, bool) {
    let (team, blocks) = comptime!((config.target.team, config.layout.blocks));
    let block = (pass * config.steps + step) * team + UNIT_POS as usize % team;
    let is_real = block < blocks || comptime!(!config.is_ragged());
    (select(is_real, block, blocks - 1), is_real)
}

#[cube]
fn load_pass(
    weights: &Rows,
    row: usize,
    pass: usize,
    blocks: &mut Array<u32>,
    #[comptime] config: ResidentConfig,
) {
    #[unroll]
    for slot in 0..comptime!(config.steps * config.rows) {
        let (block, _) = own_block(pass, comptime!(slot / config.rows), config);
        let row = weights.place(row + comptime!(slot % config.rows));
        load_block(weights, row, block, blocks, slot, comptime!(config.layout));
    }
}

#[cube]
fn add_pass(
    blocks: &Array<u32>,
    x: &[Chunk],
    pass: usize,
    sums: &mut Array<f32>,
    #[comptime] config: ResidentConfig,
) {
    #[unroll]
    for i in 0..comptime!(config.steps * config.tokens * config.rows) {
        let (step, output) =
            comptime!((i / (config.tokens * config.rows), i % (config.tokens * config.rows)));
        let (block, is_real) = own_block(pass, step, config);
        let at = block + comptime!(output / config.rows * token_chunks(config.layout));
        let slot = comptime!(step * config.rows + output % config.rows);
        let dot = quantized_dot(blocks, slot, x, at, comptime!(config.layout), comptime!(config.target.isa));
        sums[output] += select(is_real, dot, 0.0);
    }
}

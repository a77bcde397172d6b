//! The product for a token or two and quantised weights, with no kernel ahead of it to encode them.
//!
//! A cube or two stay on each multiprocessor. Each asks for its first weights, encodes the tokens into shared memory
//! while they come, and then its teams go down the rows, asking for each pass of blocks once they have used the last.

use cubecl::prelude::*;
use portfire_layout::{BLOCK, Layout};

use super::block::{Rows, load_block, loaded_words, new_blocks};
use super::dot::quantized_dot;
use super::encode::{Encoding, store_bytes};
use super::gather::NO_SLOT;
use super::input::{Input, Moments, Source, load, moments, transformed};
use super::output::{Destination, Output, arity};
use super::part::Part;
use super::picks::{Picks, PicksLaunch, Uses};
use crate::chunk::{Chunk, filled};
use crate::gpu::{Gpu, cubes, launch, units};
use crate::target::Target;
use crate::team::{Fold, across_cube_once, across_team, own_team};
use crate::tuning::ResidentTile;
use crate::vendor::{await_previous, release_next};

const MAX_ROWS: usize = 4;
const MAX_COLUMNS: usize = 32_768;

/// Which of a part's matrices each row of the input meets. With several, each row of the output has cubes of its own.
pub enum Matrices {
    One,
    /// Each in turn.
    Heads,
    Picked(Box<PicksLaunch>, Uses),
}

/// `None` where a cube's tokens are too many or too long. Each is `joined` rows of the input.
pub fn tile_for(gpu: &Gpu, layout: Layout, tokens: usize, joined: usize) -> Option<ResidentTile> {
    let tile = (*gpu.tuning.resident.get(tokens - 1)?)?;
    let fits = 16 * (tokens * joined * token_chunks(layout) + tile.units) <= gpu.shared_memory;
    (fits && joined * layout.blocks * BLOCK <= MAX_COLUMNS && joined <= tile.units && !layout.is_dense())
        .then_some(tile)
}

fn token_chunks(layout: Layout) -> usize {
    layout.blocks * Encoding::Bytes.chunks_per_block()
}

pub fn launch(
    gpu: &Gpu,
    tile: ResidentTile,
    part: &Part,
    input: Input,
    matrices: Matrices,
    out: Destination,
) {
    let (tokens, heads, uses, picks) = match matrices {
        Matrices::One => (out.tokens, None, None, None),
        Matrices::Heads => (1, Some(part.matrices), None, None),
        Matrices::Picked(picks, uses) => (1, None, Some(uses), Some(*picks)),
    };
    let config = ResidentConfig {
        heads,
        ..ResidentConfig::new(gpu.target, tile, part.layout, uses, tokens, out.arity())
    };
    let sets = out.tokens / tokens;
    // A cube is worth its encoding only if a fair share of its teams have rows.
    let worthwhile = part.rows.div_ceil(config.rows * config.teams().div_ceil(4));
    let count = (gpu.cores * tile.cubes_per_core / sets).clamp(1, worthwhile);
    let (weights, (vector, source)) = (part.streamed(out.gate.is_some(), gpu), input.source());
    let (grid, cube) = (cubes(count, sets, 1), units(tile.units));
    // SAFETY: rows and blocks are clamped for reading, and only real rows are written. `ExpertPool` vouches for the
    // picks' experts and slots.
    unsafe {
        launch!(
            gpu,
            resident_vector,
            grid,
            cube,
            vector,
            weights,
            source,
            picks.into(),
            out.argument(),
            config
        )
    };
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct ResidentConfig {
    /// Of a row in the buffer.
    stored: Layout,
    /// Of all that a cube's picks join.
    layout: Layout,
    heads: Option<usize>,
    uses: Option<Uses>,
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
    fn new(
        target: Target,
        tile: ResidentTile,
        stored: Layout,
        uses: Option<Uses>,
        tokens: usize,
        arity: usize,
    ) -> Self {
        let layout = Layout { blocks: stored.blocks * uses.map_or(1, Uses::joined), ..stored };
        let (row_steps, slots) = (layout.blocks.div_ceil(target.team), tile.words / loaded_words(layout));
        // More tokens mean more of shared memory to read for each weight: spread that over more rows.
        let rows = (slots / row_steps / arity * arity).clamp(arity.max(tokens.min(2)), MAX_ROWS);
        let passes = row_steps.div_ceil((slots / rows).max(1));
        let steps = row_steps.div_ceil(passes);
        Self { stored, layout, heads: None, uses, target, units: tile.units, tokens, rows, passes, steps }
    }

    fn joined(self) -> usize {
        self.uses.map_or(1, Uses::joined)
    }

    fn has_one_matrix(self) -> bool {
        self.heads.is_none() && self.uses.is_none()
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
    picks: &ComptimeOption<Picks>,
    out: &mut Output,
    #[comptime] config: ResidentConfig,
) {
    let (layout, target, rows, passes) =
        comptime!((config.layout, config.target, config.rows, config.passes));
    let mut x = Shared::<[Chunk]>::new_slice(comptime!(config.tokens * token_chunks(layout)));
    release_next(target);
    let slots = own_slots(picks, config);
    let (count, set) = (weights.count as usize, own_set(config));
    let first_row = (own_team(target) * CUBE_COUNT_X as usize + CUBE_POS_X as usize) * rows;
    let stride = CUBE_COUNT_X as usize * comptime!(config.teams() * rows);
    let mut blocks = new_blocks(comptime!(config.steps * rows), layout);
    if first_row < count {
        load_pass(weights, &slots, first_row, 0, &mut blocks, config);
    }
    if comptime!(config.uses.is_none()) {
        await_previous(target);
    }
    let factors = encode(source, picks, &mut x, config);

    let (arity, outputs) = comptime!((arity(out.gate), config.tokens * rows));
    for row in range_stepped(first_row, count, stride) {
        let mut addends = Array::<f32>::new(outputs);
        let mut biases = filled(outputs, 0.0);
        #[unroll]
        for i in 0..outputs {
            let row = (row + comptime!(i % rows)).min(count - 1);
            addends[i] = out.addend(set + comptime!(i / rows), row);
            #[comptime]
            if let ComptimeOption::Some(picks) = picks {
                biases[i] = picks.bias(weights.place(row), count);
            }
        }
        let mut sums = filled(outputs, 0.0);
        for pass in 0..passes {
            add_pass(&blocks, &slots, &x, pass, &mut sums, config);
            let next_row = select(pass + 1 == passes, row + stride, row);
            if next_row < count {
                load_pass(weights, &slots, next_row, (pass + 1) % passes, &mut blocks, config);
            }
        }
        #[unroll]
        for i in 0..outputs {
            sums[i] = across_team(sums[i], comptime!(target.team), Fold::Sum) * factors[comptime!(i / rows)];
            if comptime!(config.uses.is_some()) {
                sums[i] += biases[i];
            }
        }
        #[unroll]
        for column in 0..comptime!(outputs / arity) {
            let i = comptime!(column * arity);
            let (value, row) =
                (out.joined(sums[i], sums[comptime!(i + arity - 1)]) + addends[i], row + comptime!(i % rows));
            if UNIT_POS as usize % target.team == 0 && row < count {
                out.store(set + comptime!(i / rows), row / arity, value);
            }
        }
    }
}

/// The first row of the output that this cube has.
#[cube]
fn own_set(#[comptime] config: ResidentConfig) -> usize {
    if comptime!(config.has_one_matrix()) { 0usize.runtime() } else { CUBE_POS_Y as usize }
}

/// Those of the cube's picks. They come from the kernel ahead, so with any it waits here, and asks for no weights early.
#[cube]
fn own_slots(picks: &ComptimeOption<Picks>, #[comptime] config: ResidentConfig) -> Shared<[u32]> {
    let joined = comptime!(config.joined());
    let mut slots = Shared::<[u32]>::new_slice(joined);
    #[comptime]
    if let ComptimeOption::Some(picks) = picks {
        await_previous(comptime!(config.target));
        let slot = picks.slot((UNIT_POS as usize).min(joined - 1));
        if comptime!(matches!(picks.uses, Uses::Apart(_))) {
            if slot == NO_SLOT {
                terminate!();
            }
        }
        if (UNIT_POS as usize) < joined {
            slots[UNIT_POS as usize] = slot;
        }
        sync_cube();
    }
    slots
}

/// Of the matrix that has a block of the cube's rows.
#[cube]
fn slot_of(slots: &Shared<[u32]>, block: usize, #[comptime] config: ResidentConfig) -> u32 {
    if comptime!(config.uses.is_some()) {
        slots[block / comptime!(config.stored.blocks)]
    } else {
        (own_set(config) % comptime!(config.heads.unwrap_or(1))) as u32
    }
}

/// Gives what each token's sums are still to be multiplied by.
#[cube]
fn encode<N: Size>(
    source: &Source<N>,
    picks: &ComptimeOption<Picks>,
    x: &mut [Chunk],
    #[comptime] config: ResidentConfig,
) -> Array<f32> {
    let (tokens, only_scales) = (comptime!(config.tokens), source.only_scales());
    let mut factors = filled(tokens, 1.0);
    let mut squares = Array::<f32>::new(tokens);
    #[unroll]
    for token in 0..tokens {
        squares[token] = encode_token(source, picks, token, x, config);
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
    picks: &ComptimeOption<Picks>,
    token: usize,
    x: &mut [Chunk],
    #[comptime] config: ResidentConfig,
) -> f32 {
    let (blocks, units) = comptime!((config.layout.blocks, config.units));
    let (turns, only_scales) = (comptime!((4 * blocks).div_ceil(units)), source.only_scales());
    let first =
        own_set(config) * comptime!(config.joined()) / comptime!(config.uses.map_or(1, Uses::shared)) + token;
    let mut loaded = Sequence::<Sequence<Vector<f32, N>>>::new();
    #[unroll]
    for turn in 0..turns {
        let (pick, chunk) = own_chunk(turn, config);
        loaded.push(load(source, first + pick, chunk));
    }
    let moments = if comptime!(only_scales) {
        Moments { mean: 0.0f32.runtime(), scale: 1.0f32.runtime() }
    } else {
        moments(source, first, units, comptime!(config.target.team))
    };
    let mut squares = 0.0f32;
    #[unroll]
    for turn in 0..turns {
        let ((pick, chunk), row) = (own_chunk(turn, config), token * comptime!(token_chunks(config.layout)));
        squares += source.squares(chunk, loaded.index(turn));
        let mut values = transformed(source, chunk, loaded.index(turn), &moments);
        #[comptime]
        if let ComptimeOption::Some(picks) = picks {
            let weight = picks.weight(pick);
            #[unroll]
            for i in 0..8usize {
                values[i] *= weight;
            }
        }
        store_bytes(&values, turn * units + UNIT_POS as usize, x, row, blocks, comptime!(config.target.isa));
    }
    squares
}

/// Which of the joined rows this unit encodes in a turn, and which chunk of it.
#[cube]
fn own_chunk(turn: usize, #[comptime] config: ResidentConfig) -> (usize, usize) {
    let (at, chunks) = (turn * config.units + UNIT_POS as usize, comptime!(4 * config.stored.blocks));
    let pick = (at / chunks).min(comptime!(config.joined() - 1));
    (pick, at - pick * chunks)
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
    slots: &Shared<[u32]>,
    row: usize,
    pass: usize,
    blocks: &mut Array<u32>,
    #[comptime] config: ResidentConfig,
) {
    #[unroll]
    for slot in 0..comptime!(config.steps * config.rows) {
        let (block, _) = own_block(pass, comptime!(slot / config.rows), config);
        let row = weights.place(row + comptime!(slot % config.rows));
        let matrix = slot_of(slots, block, config);
        let first = (select(matrix == NO_SLOT, 0, matrix) * weights.count) as usize;
        let block =
            if comptime!(config.joined() > 1) { block % comptime!(config.stored.blocks) } else { block };
        load_block(weights, first + row, block, blocks, slot, comptime!(config.stored));
    }
}

#[cube]
fn add_pass(
    blocks: &Array<u32>,
    slots: &Shared<[u32]>,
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
        sums[output] += select(is_real & (slot_of(slots, block, config) != NO_SLOT), dot, 0.0);
    }
}

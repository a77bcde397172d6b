//! The product for a few tokens, which waits on memory alone. A few teams take some rows, and their lanes
//! take the rows' blocks in turn.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::block::{Rows, dense_chunk, load_block, new_blocks};
use super::dot::quantized_dot;
use super::encode::Encoding;
use super::gather::{Gather, GatherLaunch, Job, NO_SLOT, input_row};
use super::output::{Destination, Output, arity};
use super::part::Part;
use crate::chunk::{Chunk, Eight, Floats, filled, unpack};
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_team};
use crate::vendor::follow_previous;
use portfire_layout::Layout;

pub const MAX_TOKENS: usize = 4;
const UNITS: usize = 128;
const MAX_TEAMS: usize = 4;
/// Of weights, in each lane.
const CHUNKS_IN_FLIGHT: usize = 4;

pub fn encoding(layout: Layout) -> Encoding {
    if layout.is_dense() { Encoding::Floats } else { Encoding::Bytes }
}

/// That one launch is sure to cover. Vulkan's grids may be only 65,535 cubes long.
pub fn most_rows(gpu: &Gpu) -> usize {
    gpu.client.properties().hardware.max_cube_count.0 as usize * (UNITS / (MAX_TEAMS * gpu.target.team))
}

/// `x` has room for the next power of two of tokens.
pub fn launch(gpu: &Gpu, part: &Part, x: &Handle, out: Destination) {
    let tokens = out.tokens.next_power_of_two();
    // More tokens mean more activations to read for each weight: spread that over more rows.
    let rows = tokens.min(2).next_multiple_of(out.arity());
    let config = VectorConfig::new(gpu, part.layout, tokens, rows);
    multiply(gpu, part, slice::<u32>(x, tokens * config.x_chunks * 4), None, out, config);
}

/// `x` has `inputs` rows, and `out` one for each pick.
pub fn launch_gathered(
    gpu: &Gpu,
    part: &Part,
    x: &Handle,
    inputs: usize,
    gather: GatherLaunch,
    out: Destination,
) {
    // Experts' rows are short, so a lane needs several to keep its loads in flight.
    let lane_chunks = part.layout.blocks.div_ceil(gpu.target.team) * part.layout.chunks.max(1);
    let rows = (CHUNKS_IN_FLIGHT / lane_chunks).max(1);
    let config = VectorConfig { is_gathered: true, ..VectorConfig::new(gpu, part.layout, 1, rows) };
    multiply(gpu, part, slice::<u32>(x, inputs * config.x_chunks * 4), Some(gather), out, config);
}

fn multiply(
    gpu: &Gpu,
    part: &Part,
    x: BufferArg,
    gather: Option<GatherLaunch>,
    out: Destination,
    config: VectorConfig,
) {
    let (cube_rows, picks) =
        (UNITS / config.lanes() * config.rows, if config.is_gathered { out.tokens } else { 1 });
    let (grid, cube) = (cubes(part.rows.div_ceil(cube_rows), picks, 1), units(UNITS));
    let (weights, tokens) = (part.argument(out.gate.is_some()), out.tokens as u32);
    // SAFETY: rows and blocks are clamped for reading, and only real rows and tokens are written. `ExpertPool`
    // vouches for a gather's experts and slots.
    unsafe {
        if config.layout.is_dense() {
            launch!(gpu, dense_vector, grid, cube, weights, x, gather.into(), out.argument(), tokens, config);
        } else {
            launch!(
                gpu,
                quantized_vector,
                grid,
                cube,
                weights,
                x,
                gather.into(),
                out.argument(),
                tokens,
                config
            );
        }
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct VectorConfig {
    layout: Layout,
    target: Target,
    tokens: usize,
    /// For each token.
    x_chunks: usize,
    rows: usize,
    /// That share those rows.
    teams: usize,
    /// Blocks of a row that a lane asks for before it uses the first.
    unroll: usize,
    is_gathered: bool,
}

impl VectorConfig {
    fn new(gpu: &Gpu, layout: Layout, tokens: usize, rows: usize) -> Self {
        let x_chunks = layout.blocks * encoding(layout).chunks_per_block();
        // With no scales to share, each chunk of f16 counts as a block, so that a team reads one run of bytes.
        let layout = if layout.is_dense() {
            Layout { blocks: 4 * layout.blocks, chunks: 1, ..layout }
        } else {
            layout
        };
        let unroll = (CHUNKS_IN_FLIGHT / layout.chunks.max(1) / rows).max(1);
        // Enough that a lane asks for about all of its blocks at once.
        let pass = gpu.target.team * unroll;
        let teams = ((layout.blocks + pass / 2) / pass).next_power_of_two().min(MAX_TEAMS);
        Self { layout, target: gpu.target, tokens, x_chunks, rows, teams, unroll, is_gathered: false }
    }

    fn lanes(self) -> usize {
        self.teams * self.target.team
    }
}

// Two names, so that a profile, and the check of AMD's machine code, can tell them apart.
#[cube(launch_unchecked, create_dummy_kernel)]
fn dense_vector(
    weights: &Rows,
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    out: &mut Output,
    tokens: u32,
    #[comptime] config: VectorConfig,
) {
    matrix_vector(weights, x, gather, out, tokens, config);
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn quantized_vector(
    weights: &Rows,
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    out: &mut Output,
    tokens: u32,
    #[comptime] config: VectorConfig,
) {
    matrix_vector(weights, x, gather, out, tokens, config);
}

/// Where a lane's operands begin.
#[derive(CubeType)]
struct Origin {
    /// The row of the buffer where its matrix does.
    matrix: usize,
    row: usize,
    x: usize,
}

#[cube]
fn matrix_vector(
    weights: &Rows,
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    out: &mut Output,
    tokens: u32,
    #[comptime] config: VectorConfig,
) {
    follow_previous(comptime!(config.target));
    let job = Job::of_vector(gather, tokens);
    if comptime!(config.is_gathered) {
        if job.slot == NO_SLOT {
            terminate!();
        }
    }
    let lanes = comptime!(config.lanes());
    let lane = UNIT_POS as usize % lanes;
    let origin = Origin {
        matrix: (job.slot * weights.count) as usize,
        row: ABSOLUTE_POS_X as usize / lanes * config.rows,
        x: input_row(gather, job.start) * config.x_chunks,
    };
    let last_row = weights.count as usize - 1;
    let count = comptime!(config.tokens * config.rows);

    // Asked for now, so that the kernel does not end on a wait for memory.
    let mut addends = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        let token = job.start + (job.count - 1).min(comptime!(i / config.rows));
        addends[i] = out.addend(token, (origin.row + comptime!(i % config.rows)).min(last_row));
    }

    let mut sums = filled(count, 0.0);
    let span = comptime!(config.unroll * config.lanes());
    let whole_passes = comptime!(config.layout.blocks / span);
    for pass in 0..whole_passes {
        add_blocks(weights, x, &origin, pass * span + lane, &mut sums, span, config);
    }
    let done = comptime!(whole_passes * span);
    add_blocks(weights, x, &origin, done + lane, &mut sums, comptime!(config.layout.blocks - done), config);

    add_lanes(&mut sums, config);
    let arity = comptime!(arity(out.gate));
    #[unroll]
    for column in 0..comptime!(count / arity) {
        let i = comptime!(column * arity);
        let value = out.joined(sums[i], sums[comptime!(i + arity - 1)]) + addends[i];
        let (token, row) = (comptime!(i / config.rows), origin.row + comptime!(i % config.rows));
        if lane == 0 && row <= last_row && job.count > token {
            out.store(job.start + token, row / arity, value);
        }
    }
}

/// Leaves the whole of each sum with the first of the lanes that share it.
#[cube]
fn add_lanes(sums: &mut Array<f32>, #[comptime] config: VectorConfig) {
    let (team, count) = comptime!((config.target.team, config.tokens * config.rows));
    #[unroll]
    for i in 0..count {
        sums[i] = across_team(sums[i], team, Fold::Sum);
    }
    if comptime!(config.teams > 1) {
        let mut parts = Shared::<[f32]>::new_slice(comptime!(UNITS / team * count));
        let own = UNIT_POS as usize / team * count;
        if UNIT_POS as usize % team == 0 {
            #[unroll]
            for i in 0..count {
                parts[own + i] = sums[i];
            }
        }
        sync_cube();
        if UNIT_POS as usize % comptime!(config.lanes()) == 0 {
            #[unroll]
            for i in count..comptime!(config.teams * count) {
                sums[comptime!(i % count)] += parts[own + i];
            }
        }
    }
}

/// Adds this lane's share of `span` blocks, of which its first is `first_block`.
#[cube]
fn add_blocks(
    weights: &Rows,
    x: &[Chunk],
    origin: &Origin,
    first_block: usize,
    sums: &mut Array<f32>,
    #[comptime] span: usize,
    #[comptime] config: VectorConfig,
) {
    let layout = comptime!(config.layout);
    let lanes = comptime!(config.lanes());
    let steps = comptime!(span.div_ceil(lanes));
    let mut blocks = new_blocks(comptime!(steps.max(1) * config.rows), layout);
    #[unroll]
    for slot in 0..comptime!(steps * config.rows) {
        let row = origin.matrix + weights.place(origin.row + comptime!(slot % config.rows));
        let block = (first_block + comptime!(slot / config.rows * lanes)).min(layout.blocks - 1);
        load_block(weights, row, block, &mut blocks, slot, layout);
    }
    #[unroll]
    for step in 0..steps {
        let block = first_block + comptime!(step * lanes);
        #[unroll]
        for token in 0..comptime!(config.tokens) {
            let at = origin.x + block.min(layout.blocks - 1) + comptime!(token * config.x_chunks);
            #[unroll]
            for row in 0..comptime!(config.rows) {
                let slot = comptime!(step * config.rows + row);
                let product = if comptime!(layout.is_dense()) {
                    dense_matmul(&blocks, slot, x, at, layout)
                } else {
                    quantized_dot(&blocks, slot, x, at, layout, comptime!(config.target.isa))
                };
                let is_whole = comptime!((step + 1) * lanes <= span);
                sums[comptime!(token * config.rows + row)] +=
                    select(block < layout.blocks || is_whole, product, 0.0);
            }
        }
    }
}

#[cube]
fn dense_matmul(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    x: &[Chunk],
    at: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let (low, high) = (Floats::reinterpret(x[at]), Floats::reinterpret(x[at + layout.blocks]));
    unpack(dense_chunk(blocks, slot, 0usize, layout)).dot(&Eight { low, high })
}

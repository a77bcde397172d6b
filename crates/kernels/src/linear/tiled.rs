//! The product for many tokens, on matrix cores.
//!
//! Each weight belongs to one lane, which loads it a round ahead and dequantises it in registers. The
//! tokens, which the whole cube needs, take turns in two halves of shared memory.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::block::{Rows, dense_chunk, dequantize, load_block, load_chunk, new_blocks};
use super::cooperative::{self, CooperativeConfig, cooperative_matrix};
use super::gather::{Gather, GatherLaunch, Job, NO_SLOT, input_row};
use super::output::{Destination, Output};
use super::part::Part;
use super::slab::{Slab, write_slab};
use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::stage::Stage;
use crate::target::Target;
use crate::tile::{self, COLUMNS, Form, LANES, Shape, Sums};
use crate::tuning::{MatmulTile, Tuning};
use crate::vendor::follow_previous;
use portfire_layout::{Layout, ROUND};

/// A token's chunks in one round.
const ROUND_CHUNKS: usize = 4 * ROUND;
/// A split is worth its partial sums only if it has this many rounds.
const MIN_SPLIT_ROUNDS: usize = 4;
const PLANES_PER_CORE: usize = 16;

/// Tokens in the tile that suits a product of so many.
pub fn tile_for(gpu: &Gpu, tokens: usize) -> usize {
    let Tuning { wide, narrow, cooperative, .. } = gpu.tuning;
    match cooperative.zip(gpu.fragments) {
        _ if tokens <= 2 * narrow.tokens => narrow.tokens,
        Some((tile, fragments)) => tile.tokens * fragments.size,
        None => wide.tokens,
    }
}

pub fn shared_bytes(gpu: &Gpu, tile: MatmulTile) -> usize {
    16 * TiledConfig::shared_chunks(Form::of(gpu.target.isa), tile)
}

/// The two kernels have the same arguments and the same kind of grid.
#[derive(Clone, Copy)]
enum Kernel {
    Registers(TiledConfig),
    Cooperative(CooperativeConfig),
}

impl Kernel {
    fn new(gpu: &Gpu, layout: Layout, tokens: usize, is_gathered: bool) -> Self {
        let Tuning { wide, narrow, cooperative, .. } = gpu.tuning;
        let (form, tile) = (Form::of(gpu.target.isa), if tokens == narrow.tokens { narrow } else { wide });
        match cooperative.zip(gpu.fragments) {
            Some((wide, fragments)) => {
                let tile =
                    if tokens == narrow.tokens { cooperative::narrow(tokens, fragments) } else { wide };
                Self::Cooperative(CooperativeConfig { layout, fragments, tile, is_gathered })
            }
            None => Self::Registers(TiledConfig { layout, form, tile, is_gathered }),
        }
    }

    /// A cube's rows and planes.
    fn cube(self) -> (usize, usize) {
        match self {
            Self::Registers(config) => (config.cube_rows(), config.tile.planes),
            Self::Cooperative(config) => (config.cube_rows(), config.planes()),
        }
    }
}

/// `x` holds f16 rows, with room for whole tiles of tokens.
pub fn launch(gpu: &Gpu, part: &Part, x: &Handle, out: Destination) {
    let (layout, tile) = (part.layout, tile_for(gpu, out.tokens));
    let kernel = Kernel::new(gpu, layout, tile, false);
    let (across, (cube_rows, planes), rounds) =
        (out.tokens.div_ceil(tile), kernel.cube(), layout.blocks / ROUND);
    // A wide tile takes twice the registers, so half as many planes fill the card.
    let planes = across * part.rows.div_ceil(cube_rows) * planes * (tile / COLUMNS).min(2);
    let split_rounds = rounds.div_ceil(gpu.splits(planes, PLANES_PER_CORE)).max(MIN_SPLIT_ROUNDS);

    out.in_splits(gpu, rounds.div_ceil(split_rounds), part.rows, |out| {
        let x = slice::<u32>(x, across * tile * layout.blocks * 16);
        multiply(gpu, part, x, None, out, across, split_rounds, kernel);
    });
}

/// `x` has `inputs` rows of f16, and `out` one for each pick. The picks are grouped in `tiles`, of `tile` each.
pub fn launch_gathered(
    gpu: &Gpu,
    part: &Part,
    x: &Handle,
    inputs: usize,
    gather: GatherLaunch,
    (tile, tiles): (usize, usize),
    out: Destination,
) {
    let (x, kernel) =
        (slice::<u32>(x, inputs * part.layout.blocks * 16), Kernel::new(gpu, part.layout, tile, true));
    multiply(gpu, part, x, Some(gather), out, tiles, part.layout.blocks / ROUND, kernel);
}

fn multiply(
    gpu: &Gpu,
    part: &Part,
    x: BufferArg,
    gather: Option<GatherLaunch>,
    out: Destination,
    tiles: usize,
    split_rounds: usize,
    kernel: Kernel,
) {
    let splits = (part.layout.blocks / ROUND).div_ceil(split_rounds);
    let grid = cubes(tiles, part.rows.div_ceil(kernel.cube().0), splits);
    let (tokens, rounds) = ((out.tokens / splits) as u32, split_rounds as u32);
    let (weights, gather, out) = (part.argument(out.gate.is_some()), gather.into(), out.argument());
    // SAFETY: rows and blocks are clamped for reading, `x` holds whole tiles, and only real rows and tokens
    // are written, in a layer of `out` for each split. `ExpertPool` vouches for a gather's experts and slots.
    unsafe {
        match kernel {
            Kernel::Registers(config) => {
                let cube = units(config.units());
                launch!(
                    gpu,
                    matrix_matrix,
                    grid,
                    cube,
                    weights,
                    x,
                    gather,
                    out,
                    tokens,
                    rounds,
                    config,
                    gpu.target
                );
            }
            Kernel::Cooperative(config) => {
                let cube = units(config.units());
                launch!(
                    gpu,
                    cooperative_matrix,
                    grid,
                    cube,
                    weights,
                    x,
                    gather,
                    out,
                    tokens,
                    rounds,
                    config,
                    gpu.target
                );
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct TiledConfig {
    layout: Layout,
    form: Form,
    tile: MatmulTile,
    is_gathered: bool,
}

impl TiledConfig {
    fn units(self) -> usize {
        self.tile.planes * LANES
    }

    fn plane_rows(self) -> usize {
        self.tile.lane_rows * self.form.row_step
    }

    fn cube_rows(self) -> usize {
        self.tile.planes * self.plane_rows()
    }

    /// Padded so that the eight lanes that read together use eight different banks: on NVIDIA they are
    /// four blocks of two tokens, elsewhere eight tokens.
    fn token_stride(form: Form) -> usize {
        ROUND_CHUNKS + if form.share == 4 { 4 } else { 1 }
    }

    fn staged_chunks(form: Form, tile: MatmulTile) -> usize {
        tile.tokens * Self::token_stride(form)
    }

    /// The sums leave in as few turns as the room that the tokens had allows.
    fn slab(form: Form, tile: MatmulTile) -> Slab {
        let (rows, units) = (tile.planes * tile.lane_rows * form.row_step, tile.planes * LANES);
        let mut slab = Slab { rows, tokens: tile.tokens, units };
        while slab.tokens > COLUMNS && slab.chunks() > 2 * Self::staged_chunks(form, tile) {
            slab.tokens /= 2;
        }
        slab
    }

    /// For the tokens' two halves, and afterwards for the sums on their way out.
    fn shared_chunks(form: Form, tile: MatmulTile) -> usize {
        (2 * Self::staged_chunks(form, tile)).max(Self::slab(form, tile).chunks())
    }

    fn shape(self) -> Shape {
        let (form, rows, tiles) = (self.form, self.tile.lane_rows, self.tile.tokens / COLUMNS);
        Shape { form, rows, tiles, column_stride: Self::token_stride(form), chunk_stride: ROUND }
    }
}

#[cube]
fn stage_round(
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    job: &Job,
    round: usize,
    staged: &mut [Chunk],
    half: usize,
    #[comptime] config: TiledConfig,
) -> Stage {
    let tokens_at_once = comptime!(config.units() / ROUND_CHUNKS);
    let (row_chunks, stride) = comptime!((config.layout.blocks * 4, TiledConfig::token_stride(config.form)));
    let (token, chunk) = (UNIT_POS as usize / ROUND_CHUNKS, UNIT_POS as usize % ROUND_CHUNKS);
    let copies = comptime!(config.tile.tokens / tokens_at_once);
    let mut stage = Stage::new(copies, comptime!(config.form.isa));
    #[unroll]
    for i in 0..copies {
        let skip = comptime!(i * tokens_at_once);
        let to = half + tile::staged_column(token + skip, comptime!(config.form)) * stride + chunk;
        let row = input_row(gather, job.output_row(gather, token + skip));
        stage.start(i, x, row * row_chunks + round * ROUND_CHUNKS + chunk, staged, to);
    }
    stage
}

/// This lane's first row.
#[cube]
fn row_in_cube(#[comptime] config: TiledConfig) -> usize {
    UNIT_POS as usize / LANES * comptime!(config.plane_rows()) + tile::first_row(comptime!(config.form))
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn matrix_matrix(
    weights: &Rows,
    x: &[Chunk],
    gather: &ComptimeOption<Gather>,
    out: &mut Output,
    tokens: u32,
    split_rounds: u32,
    #[comptime] config: TiledConfig,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (layout, form, shape) = comptime!((config.layout, config.form, config.shape()));
    let half_size = comptime!(TiledConfig::staged_chunks(form, config.tile));
    let mut staged = Shared::<[Chunk]>::new_slice(comptime!(TiledConfig::shared_chunks(form, config.tile)));

    let job = Job::of_tile(gather, tokens, comptime!(config.tile.tokens));
    if comptime!(config.is_gathered) {
        if job.slot == NO_SLOT {
            terminate!();
        }
    }
    let matrix = (job.slot * weights.count) as usize;
    let first_row = CUBE_POS_Y as usize * comptime!(config.cube_rows()) + row_in_cube(config);
    let first_round = (CUBE_POS_Z * split_rounds) as usize;
    let end_round = (first_round + split_rounds as usize).min(comptime!(layout.blocks / ROUND));

    let first_stage = stage_round(x, gather, &job, first_round, &mut staged, 0, config);
    let mut rows = Array::<usize>::new(comptime!(shape.rows));
    let mut blocks = new_blocks(comptime!(shape.rows), layout);
    let mut sums = Sums::zeros(shape);
    #[unroll]
    for r in 0..comptime!(shape.rows) {
        rows[r] = matrix + weights.place(first_row + comptime!(r * form.row_step));
        load_block(weights, rows[r], first_round * ROUND + tile::chunk_part(form), &mut blocks, r, layout);
    }
    first_stage.finish(&mut staged);

    for round in first_round..end_round {
        let half = (round - first_round) % 2 * half_size;
        let stage = stage_round(
            x,
            gather,
            &job,
            (round + 1).min(end_round - 1),
            &mut staged,
            half_size - half,
            config,
        );
        #[unroll(form.share == ROUND)]
        for pass in 0..comptime!(ROUND / form.share) {
            let block = pass * form.share + tile::chunk_part(form);
            add_block(
                weights,
                &rows,
                round * ROUND + block,
                &mut blocks,
                &staged,
                half + block,
                &mut sums,
                config,
            );
        }
        stage.finish(&mut staged);
    }

    store(&sums, &mut staged, gather, &job, out, tokens as usize, weights.count as usize, config);
}

/// Turns the sums round in shared memory, so that neighbouring units write neighbouring values.
#[cube]
fn store(
    sums: &Sums,
    shared: &mut [Chunk],
    gather: &ComptimeOption<Gather>,
    job: &Job,
    out: &mut Output,
    tokens: usize,
    rows: usize,
    #[comptime] config: TiledConfig,
) {
    let (form, slab) = comptime!((config.form, TiledConfig::slab(config.form, config.tile)));
    let (stride, runs) = comptime!((slab.stride(), slab.tokens / form.row_lanes / 8));
    let first = row_in_cube(config) * stride + tile::first_column(form) / 4;
    #[unroll]
    for turn in 0..comptime!(config.tile.tokens / slab.tokens) {
        if comptime!(turn > 0) {
            sync_cube();
        }
        #[unroll]
        for i in 0..comptime!(config.tile.lane_rows * runs) {
            let (r, run) = comptime!((i / runs, i % runs));
            let at = first + comptime!(r * form.row_step * stride + 2 * run * form.row_lanes);
            let eight = sums.run(r, comptime!(turn * runs + run));
            shared[at] = Chunk::reinterpret(eight.low);
            shared[at + 1] = Chunk::reinterpret(eight.high);
        }
        sync_cube();
        write_slab(&*shared, comptime!(turn * slab.tokens), gather, job, out, tokens, rows, slab);
    }
}

/// Multiplies each row's block by the tokens at `staged[at]`, while its next one takes its place.
#[cube]
fn add_block(
    weights: &Rows,
    rows: &Array<usize>,
    block: usize,
    blocks: &mut Array<u32>,
    staged: &[Chunk],
    at: usize,
    sums: &mut Sums,
    #[comptime] config: TiledConfig,
) {
    let (layout, depth, shape) = comptime!((config.layout, config.form.depth, config.shape()));
    let next = (block + comptime!(config.form.share)).min(layout.blocks - 1);
    let current = weights.set_aside(&*blocks, comptime!(shape.rows), layout);
    if comptime!(!layout.is_dense()) {
        #[unroll]
        for r in 0..comptime!(shape.rows) {
            load_block(weights, rows[r], next, blocks, r, layout);
        }
    }
    #[unroll]
    for step in 0..comptime!(4 / depth) {
        // Two whole blocks of f16 would not fit the registers: while one half is used, the other loads.
        if comptime!(layout.is_dense() && (step * depth).is_multiple_of(2)) {
            let wanted = if comptime!(step == 0) { block } else { next };
            #[unroll]
            for i in 0..comptime!(2 * shape.rows) {
                let (r, chunk) = comptime!((i / 2, 2 - step * depth + i % 2));
                load_chunk(weights, rows[r], 0usize, wanted, chunk, blocks, r, layout);
            }
        }
        let mut left = Sequence::<Chunk>::new();
        #[unroll]
        for i in 0..comptime!(shape.rows * depth) {
            let (r, chunk) = comptime!((i / depth, step * depth + i % depth));
            if comptime!(layout.is_dense()) {
                left.push(dense_chunk(&*blocks, r, chunk, layout));
            } else {
                left.push(dequantize(&current, r, chunk, layout, comptime!(config.form.isa)));
            }
        }
        sums.multiply(&left, staged, at + comptime!(step * depth * ROUND));
    }
}

//! The product for a few tokens, which waits on memory alone. A team takes some rows; each lane takes
//! every team-th block of them.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_formats::DType;

use super::Part;
use super::block::{Rows, dense_chunk, load_block, minimum, new_blocks, quad, scale};
use super::output::{Destination, Output};
use super::prepare::Encoding;
use crate::chunk::{Chunk, Eight, Floats, filled, unpack};
use crate::gpu::{Gpu, Target, cubes, slice, units};
use crate::team::{Fold, across_team};
use crate::vendor::dot4;
use portfire_layout::Layout;

pub const MAX_TOKENS: usize = 4;

pub fn encoding(layout: Layout) -> Encoding {
    if layout.is_dense() { Encoding::Floats } else { Encoding::Bytes }
}

/// `x` has room for the next power of two of tokens.
pub fn launch(gpu: &Gpu, part: &Part, x: &Handle, out: Destination) {
    let (layout, tokens) = (part.layout, out.tokens.next_power_of_two());
    // More tokens mean more activations to read for each weight: spread that over more rows.
    let rows = gpu.tuning.vector_rows * tokens.min(2);
    let unroll = (gpu.tuning.vector_chunks / layout.chunks / rows).max(1);
    let plan = Plan { layout, target: gpu.target, tokens, rows, unroll };
    let cube_rows = gpu.tuning.vector_units / gpu.target.team * rows;
    let (grid, cube) = (cubes(part.rows.div_ceil(cube_rows), 1, 1), units(gpu.tuning.vector_units));
    let x = slice::<u32>(x, tokens * layout.blocks * encoding(layout).chunks_per_block() * 4);
    let kernel =
        if layout.is_dense() { dense_vector::launch_unchecked } else { quantized_vector::launch_unchecked };
    // SAFETY: rows and blocks are clamped for reading, and only real rows and tokens are written.
    unsafe { kernel(&gpu.client, grid, cube, part.argument(), x, out.argument(), out.tokens as u32, plan) };
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Plan {
    layout: Layout,
    target: Target,
    tokens: usize,
    rows: usize,
    /// Blocks of a row that a lane asks for before it uses the first.
    unroll: usize,
}

// Two names, so that a profile, and the check of AMD's machine code, can tell them apart.
#[cube(launch_unchecked)]
fn dense_vector(weights: &Rows, x: &[Chunk], out: &mut Output, tokens: u32, #[comptime] plan: Plan) {
    matrix_vector(weights, x, out, tokens, plan);
}

#[cube(launch_unchecked)]
fn quantized_vector(weights: &Rows, x: &[Chunk], out: &mut Output, tokens: u32, #[comptime] plan: Plan) {
    matrix_vector(weights, x, out, tokens, plan);
}

#[cube]
fn matrix_vector(weights: &Rows, x: &[Chunk], out: &mut Output, tokens: u32, #[comptime] plan: Plan) {
    let team = comptime!(plan.target.team);
    let lane = UNIT_POS as usize % team;
    let first_row = ABSOLUTE_POS_X as usize / team * plan.rows;
    let last_row = weights.count as usize - 1;
    let count = comptime!(plan.tokens * plan.rows);

    // Asked for now, so that the kernel does not end on a wait for memory.
    let mut addends = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        let token = (tokens as usize - 1).min(comptime!(i / plan.rows));
        addends[i] = out.addend(token, (first_row + comptime!(i % plan.rows)).min(last_row));
    }

    let mut sums = filled(count, 0.0);
    let unroll = comptime!(plan.unroll);
    let whole_passes = comptime!(plan.layout.blocks / team / unroll);
    for pass in 0..whole_passes {
        add_blocks(
            weights,
            x,
            first_row,
            pass * comptime!(unroll * team) + lane,
            &mut sums,
            comptime!(unroll * team),
            plan,
        );
    }
    let done = comptime!(whole_passes * unroll * team);
    add_blocks(weights, x, first_row, done + lane, &mut sums, comptime!(plan.layout.blocks - done), plan);

    #[unroll]
    for i in 0..count {
        let sum = across_team(sums[i], team, Fold::Sum) + addends[i];
        let (token, row) = (comptime!(i / plan.rows), first_row + comptime!(i % plan.rows));
        if lane == 0 && row <= last_row && tokens as usize > token {
            out.store(token, row, sum);
        }
    }
}

/// Adds this lane's share of `span` blocks, of which its first is `first_block`.
#[cube]
fn add_blocks(
    weights: &Rows,
    x: &[Chunk],
    first_row: usize,
    first_block: usize,
    sums: &mut Array<f32>,
    #[comptime] span: usize,
    #[comptime] plan: Plan,
) {
    let layout = comptime!(plan.layout);
    let team = comptime!(plan.target.team);
    let steps = comptime!(span.div_ceil(team));
    let mut blocks = new_blocks(comptime!(steps.max(1) * plan.rows), layout);
    #[unroll]
    for slot in 0..comptime!(steps * plan.rows) {
        let row = (first_row + comptime!(slot % plan.rows)).min(weights.count as usize - 1);
        let block = (first_block + comptime!(slot / plan.rows * team)).min(layout.blocks - 1);
        load_block(weights, row, block, &mut blocks, slot, layout);
    }
    #[unroll]
    for step in 0..steps {
        let block = first_block + comptime!(step * team);
        #[unroll]
        for token in 0..comptime!(plan.tokens) {
            let at = block.min(layout.blocks - 1)
                + comptime!(token * layout.blocks * encoding(layout).chunks_per_block());
            #[unroll]
            for row in 0..comptime!(plan.rows) {
                let slot = comptime!(step * plan.rows + row);
                let product = if comptime!(layout.is_dense()) {
                    dense_product(&blocks, slot, x, at, layout)
                } else {
                    quantized_product(&blocks, slot, x, at, plan)
                };
                let is_whole = comptime!((step + 1) * team <= span);
                sums[comptime!(token * plan.rows + row)] +=
                    select(block < layout.blocks || is_whole, product, 0.0);
            }
        }
    }
}

#[cube]
fn dense_product(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    x: &[Chunk],
    at: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let mut sums = Floats::new(0.0f32);
    #[unroll]
    for chunk in 0..4usize {
        let low = Floats::reinterpret(x[at + comptime!(2 * chunk * layout.blocks)]);
        let high = Floats::reinterpret(x[at + comptime!((2 * chunk + 1) * layout.blocks)]);
        sums = unpack(dense_chunk(blocks, slot, chunk, layout)).add_products(&Eight { low, high }, sums);
    }
    sums.vector_sum()
}

#[cube]
fn quantized_product(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    x: &[Chunk],
    at: usize,
    #[comptime] plan: Plan,
) -> f32 {
    let layout = comptime!(plan.layout);
    let scales = Floats::reinterpret(x[at + comptime!(2 * layout.blocks)]);
    // Codes of eight bits become signed; smaller ones already fit, and their zero is taken off below.
    let (flip, zero) =
        comptime!(if layout.chunks == 2 { (0x8080_8080u32, 0.0f32) } else { (0, layout.zero as f32) });
    let mut dots = Array::<i32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let codes = x[at + comptime!(half * layout.blocks)];
        let mut dot = 0i32;
        #[unroll]
        for i in 0..4usize {
            let weights = quad(blocks, slot, comptime!(4 * half + i), layout) ^ flip;
            dot = dot4(weights, codes.extract(i), dot, comptime!(plan.target.isa));
        }
        dots[half] = dot;
    }
    let (x_scale, first_sum, second_sum) =
        (scales.extract(0usize), scales.extract(1usize), scales.extract(2usize));
    let weight_scale = scale(blocks, slot, 0usize, layout);
    if comptime!(layout.dtype == DType::Q6K) {
        weight_scale * (x_scale * f32::cast_from(dots[0]) - first_sum * zero)
            + scale(blocks, slot, 1usize, layout) * (x_scale * f32::cast_from(dots[1]) - second_sum * zero)
    } else {
        let (dot, sum) = (x_scale * f32::cast_from(dots[0] + dots[1]), first_sum + second_sum);
        if comptime!(layout.has_minimum()) {
            weight_scale * dot + minimum(blocks, slot, layout) * sum
        } else {
            weight_scale * (dot - sum * zero)
        }
    }
}

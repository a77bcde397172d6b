//! The product for a token or two and a few long rows of f16, such as a router's. Each cube has one row, and transforms
//! its token itself, so no kernel has to go ahead of it.

use cubecl::prelude::*;

use super::encode::chunk_place;
use super::input::{Input, Source, UNITS, load, moments, transformed};
use super::output::{Destination, Output};
use super::part::Part;
use crate::chunk::{Chunk, Eight, unpack};
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_cube_once};
use crate::vendor::{await_previous, release_next, stream_chunk};
use portfire_layout::padded_blocks;

const MAX_COLUMNS: usize = 8192;
/// Every cube reads the whole token, which pays only where rows are this many times fewer than columns.
const NARROWNESS: usize = 4;

pub fn serves(part: &Part, input: Input, out: &Destination) -> bool {
    part.layout.is_dense()
        && out.gate.is_none()
        && (NARROWNESS * part.rows..=MAX_COLUMNS).contains(&input.width)
}

pub fn launch(gpu: &Gpu, part: &Part, input: Input, out: Destination) {
    let (grid, (vector, source)) = (cubes(input.tokens, part.rows, 1), input.source());
    let weights = slice::<u32>(&part.bytes, part.rows * part.layout.row_bytes() / 4);
    // SAFETY: there is a cube for each token and row, and chunks past the row's last are clamped.
    unsafe {
        launch!(gpu, narrow_vector, grid, units(UNITS), vector, weights, source, out.argument(), gpu.target)
    };
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn narrow_vector<N: Size>(
    weights: &[Chunk],
    source: &Source<N>,
    out: &mut Output,
    #[comptime] target: Target,
) {
    release_next(target);
    let (token, row, unit) = (CUBE_POS_X as usize, CUBE_POS_Y as usize, UNIT_POS as usize);
    let chunks = comptime!(4 * padded_blocks(source.width));
    let turns = comptime!(chunks.div_ceil(UNITS));
    let mut own = Sequence::<Chunk>::new();
    #[unroll]
    for turn in 0..turns {
        let at = row * chunks + chunk_place((turn * UNITS + unit).min(chunks - 1));
        own.push(stream_chunk(weights, at, 0usize, comptime!(target.isa)));
    }
    await_previous(target);
    let mut loaded = Sequence::<Sequence<Vector<f32, N>>>::new();
    #[unroll]
    for turn in 0..turns {
        loaded.push(load(source, token, turn * UNITS + unit));
    }
    let (addend, moments) = (out.addend(token, row), moments(source, token, UNITS, comptime!(target.team)));
    let mut sum = 0.0f32;
    #[unroll]
    for turn in 0..turns {
        let values = transformed(source, turn * UNITS + unit, loaded.index(turn), &moments);
        sum += unpack(*own.index(turn)).dot(&Eight::read(values.as_slice(), 0usize));
    }
    let sum = across_cube_once(sum, UNITS, comptime!(target.team), Fold::Sum);
    if unit == 0 {
        out.store(token, row, sum + addend);
    }
}

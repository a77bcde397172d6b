//! Transformed activations as f16, for the matrix cores: `[token][chunk]`, with the chunks of each round in the
//! weights' order. A row that is too large or too small for f16 is scaled by a power of two, which the product undoes.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::padded_blocks;

use super::encode::chunk_place;
use super::input::{Input, Moments, Source, load, moments, transformed};
use crate::chunk::{Chunk, Eight, pack};
use crate::gpu::{Gpu, cubes, slice, units};
use crate::team::{Fold, across_cube};

/// A row whose largest value lies between these keeps its size.
const SMALLEST: f32 = 1.0 / 1024.0;
const LARGEST: f32 = 32_768.0;
/// What any other row's largest becomes, or up to twice that.
const TARGET: f32 = 8192.0;
/// Chunks that each unit asks for at once, and ahead of a norm's barriers.
const EARLY_TURNS: usize = 2;

pub struct Halves {
    pub values: Handle,
    /// For each token, what its row was divided by.
    pub factors: Handle,
}

/// In a buffer with `room` for that many rows; the rest is left unwritten.
pub fn launch(gpu: &Gpu, input: Input, room: usize) -> Halves {
    let chunks = 4 * padded_blocks(input.width);
    let words = room.max(input.tokens) * chunks * 4;
    let halves = Halves { values: gpu.floats(words), factors: gpu.floats(input.tokens) };
    // One cube has the whole row, so as to know its largest value.
    let most = gpu.client.properties().hardware.max_units_per_cube.min(1024) as usize;
    let count = chunks.next_power_of_two().clamp(64, 1 << most.ilog2());
    let (grid, (vector, source)) = (cubes(input.tokens, 1, 1), input.source());
    let (out, factors) = (slice::<u32>(&halves.values, words), slice::<f32>(&halves.factors, input.tokens));
    let (client, team) = (&gpu.client, gpu.target.team);
    // SAFETY: reads stop at the end of each row, and writes at its last block.
    unsafe {
        encode_halves::launch_unchecked(client, grid, units(count), vector, source, out, factors, count, team)
    };
    halves
}

#[cube(launch_unchecked)]
fn encode_halves<N: Size>(
    source: &Source<N>,
    out: &mut [Chunk],
    factors: &mut [f32],
    #[comptime] units: usize,
    #[comptime] team: usize,
) {
    let (chunks, unit) = (comptime!(4 * padded_blocks(source.width)), UNIT_POS as usize);
    let early = comptime!(chunks.div_ceil(units).min(EARLY_TURNS));
    let mut loaded = Sequence::<Sequence<Vector<f32, N>>>::new();
    #[unroll]
    for turn in 0..early {
        loaded.push(load(source, turn * units + unit));
    }
    let moments = moments(source, units, team);
    let mut largest = 0.0f32;
    #[unroll]
    for turn in 0..early {
        largest = largest.max(write(source, turn * units + unit, loaded.index(turn), &moments, 1.0f32, out));
    }
    for chunk in range_stepped(early * units + unit, chunks, units) {
        largest = largest.max(write(source, chunk, &load(source, chunk), &moments, 1.0f32, out));
    }
    let largest = across_cube(largest, units, team, Fold::Max);
    let mut factor = 1.0f32;
    if largest > LARGEST || (largest < SMALLEST && largest > 1e-30) {
        factor = f32::reinterpret(u32::reinterpret(largest) & 0x7f80_0000u32) / TARGET;
        for chunk in range_stepped(unit, chunks, units) {
            write(source, chunk, &load(source, chunk), &moments, 1.0 / factor, out);
        }
    }
    if UNIT_POS == 0 {
        factors[CUBE_POS_X as usize] = factor;
    }
}

/// Writes a chunk times `scale`, and gives its largest value before that.
#[cube]
fn write<N: Size>(
    source: &Source<N>,
    chunk: usize,
    loaded: &Sequence<Vector<f32, N>>,
    moments: &Moments,
    scale: f32,
    out: &mut [Chunk],
) -> f32 {
    let chunks = comptime!(4 * padded_blocks(source.width));
    let mut values = transformed(source, chunk, loaded, moments);
    let mut largest = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        largest = largest.max(values[i].abs());
        values[i] *= scale;
    }
    if chunk < chunks {
        out[CUBE_POS_X as usize * chunks + chunk_place(chunk)] =
            pack(&Eight::read(values.as_slice(), 0usize));
    }
    largest
}

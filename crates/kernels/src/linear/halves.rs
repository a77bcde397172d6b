//! Transformed activations as f16, for the matrix cores. A row that is too large or too small for f16 is scaled by a
//! power of two, which the product undoes.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::{ROUND, padded_blocks};

use super::encode::chunk_place;
use super::input::{Input, Moments, Source, load, moments, transformed};
use crate::chunk::{Chunk, Eight, pack};
use crate::gpu::{Gpu, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_cube_once};
use crate::vendor::follow_previous;

/// A row whose largest value lies between these keeps its size.
const SMALLEST: f32 = 1.0 / 1024.0;
const LARGEST: f32 = 32_768.0;
/// What any other row's largest becomes, or up to twice that.
const TARGET: f32 = 8192.0;
/// Chunks that each unit asks for at once, and ahead of a norm's barriers.
const EARLY_TURNS: usize = 2;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Order {
    /// `[token][chunk]`, with the chunks of each round in the weights' order.
    Rows,
    /// `[round][4][token][block]`, so that a plane reads one run for its strip of tokens.
    Strips,
    /// `[half of a round][token][8]`, as a warpgroup reads it: a chunk has one word of each of the round's blocks.
    Swizzled,
}

pub struct Halves {
    pub values: Handle,
    /// For each token, what its row was divided by.
    pub factors: Handle,
}

/// In a buffer with `room` for that many rows; the rest is left unwritten.
pub fn launch(gpu: &Gpu, input: Input, room: usize, order: Order) -> Halves {
    let (chunks, room) = (4 * padded_blocks(input.width), room.max(input.tokens));
    let words = room * chunks * 4;
    let halves = Halves { values: gpu.floats(words), factors: gpu.floats(input.tokens) };
    // One cube has the whole row, so as to know its largest value.
    let count = chunks.next_power_of_two().clamp(64, gpu.most_units());
    let (grid, (vector, source)) = (gpu.folded(input.tokens), input.source());
    let out = EncodedLaunch::new(slice::<u32>(&halves.values, words), room as u32, order);
    let factors = slice::<f32>(&halves.factors, input.tokens);
    // SAFETY: reads stop at the end of each row, and writes at its last block.
    unsafe {
        launch!(gpu, encode_halves, grid, units(count), vector, source, out, factors, count, gpu.target)
    };
    halves
}

#[derive(CubeLaunch, CubeType)]
struct Encoded {
    chunks: Box<[Chunk]>,
    room: u32,
    #[cube(comptime)]
    order: Order,
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn encode_halves<N: Size>(
    source: &Source<N>,
    out: &mut Encoded,
    factors: &mut [f32],
    #[comptime] units: usize,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (chunks, team) = comptime!((4 * padded_blocks(source.width), target.team));
    let (token, unit) = (own_token(), UNIT_POS as usize);
    let early = comptime!(chunks.div_ceil(units).min(EARLY_TURNS));
    let mut loaded = Sequence::<Sequence<Vector<f32, N>>>::new();
    #[unroll]
    for turn in 0..early {
        loaded.push(load(source, token, turn * units + unit));
    }
    let moments = moments(source, token, units, team);
    let mut largest = 0.0f32;
    #[unroll]
    for turn in 0..early {
        largest = largest.max(write(source, turn * units + unit, loaded.index(turn), &moments, 1.0f32, out));
    }
    for chunk in range_stepped(early * units + unit, chunks, units) {
        largest = largest.max(write(source, chunk, &load(source, token, chunk), &moments, 1.0f32, out));
    }
    let largest = across_cube_once(largest, units, team, Fold::Max);
    let mut factor = 1.0f32;
    if largest > LARGEST || (largest < SMALLEST && largest > 1e-30) {
        factor = f32::reinterpret(u32::reinterpret(largest) & 0x7f80_0000u32) / TARGET;
        for chunk in range_stepped(unit, chunks, units) {
            write(source, chunk, &load(source, token, chunk), &moments, 1.0 / factor, out);
        }
    }
    if UNIT_POS == 0 {
        factors[token] = factor;
    }
}

/// In a grid that `Gpu::folded` made.
#[cube]
fn own_token() -> usize {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize
}

/// Writes a chunk times `scale`, and gives its largest value before that.
#[cube]
fn write<N: Size>(
    source: &Source<N>,
    chunk: usize,
    loaded: &Sequence<Vector<f32, N>>,
    moments: &Moments,
    scale: f32,
    out: &mut Encoded,
) -> f32 {
    let (chunks, token) = (comptime!(4 * padded_blocks(source.width)), own_token());
    let mut values = transformed(source, chunk, loaded, moments);
    let mut largest = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        largest = largest.max(values[i].abs());
        values[i] *= scale;
    }
    let mut packed = pack(&Eight::read(values.as_slice(), 0usize));
    let (place, room) = (chunk_place(chunk), out.room as usize);
    let at = match comptime!(out.order) {
        Order::Rows => token * chunks + place,
        Order::Strips => (place / ROUND * room + token) * ROUND + place % ROUND,
        Order::Swizzled => {
            packed = across_blocks(packed, chunk / 4);
            (place / 8 * room + token) * 8 + (place ^ token) % 8
        }
    };
    if chunk < chunks {
        out.chunks[at] = packed;
    }
    largest
}

/// A transposition among the lanes that have the same chunk of a round's four blocks. Block `b`'s gets their words `b`.
#[cube]
fn across_blocks(chunk: Chunk, block: usize) -> Chunk {
    let mut chunk = chunk;
    #[unroll]
    for exchange in 0..4usize {
        let (bit, low) = comptime!([(1usize, 0usize), (1, 2), (2, 0), (2, 1)][exchange]);
        let (is_high, high) = (block & bit != 0, comptime!(low + bit));
        let (first, second) = (chunk.extract(low), chunk.extract(high));
        let other = plane_shuffle_xor(select(is_high, first, second), comptime!(4 * bit as u32));
        chunk.insert(low, select(is_high, other, first));
        chunk.insert(high, select(is_high, second, other));
    }
    chunk
}

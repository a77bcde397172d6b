//! Transformed activations, encoded as the product for a few tokens reads them.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::{QUAD_ORDER, ROUND, padded_blocks};

use super::input::{Input, Source, UNITS, own_chunk, read};
use crate::chunk::{Chunk, Eight};
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::{Isa, Target};
use crate::vendor::{dot4, follow_previous};

/// Rows padded with zeros to whole rounds.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Encoding {
    /// `[token][3][block]`: the two halves of a block's int8 codes, then its scale and each half's sum.
    Bytes,
    /// `[token][2][chunk]`: for each chunk of a row of f16 weights, in its order, four values and four more.
    Floats,
}

impl Encoding {
    pub fn chunks_per_block(self) -> usize {
        match self {
            Self::Bytes => 3,
            Self::Floats => 8,
        }
    }
}

/// The rows, in a buffer with `room` for that many; the rest is left unwritten.
pub fn launch(gpu: &Gpu, input: Input, encoding: Encoding, room: usize) -> Handle {
    let blocks = padded_blocks(input.width);
    let words = room.max(input.tokens) * blocks * encoding.chunks_per_block() * 4;
    let out = gpu.floats(words);
    let (vector, source) = input.source();
    let (grid, cube) = (cubes(input.tokens, (4 * blocks).div_ceil(UNITS), 1), units(UNITS));
    let chunks = slice::<u32>(&out, words);
    // SAFETY: reads stop at the end of each row, and writes at its last block.
    unsafe { launch!(gpu, encode, grid, cube, vector, source, chunks, encoding, gpu.target) };
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn encode<N: Size>(
    source: &Source<N>,
    out: &mut [Chunk],
    #[comptime] encoding: Encoding,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let blocks = comptime!(padded_blocks(source.width));
    let row = CUBE_POS_X as usize * comptime!(blocks * encoding.chunks_per_block());
    let values = read(source, own_chunk(), comptime!(target.team));
    match encoding {
        Encoding::Floats => {
            let (eight, at) = (Eight::read(values.as_slice(), 0usize), row + chunk_place(own_chunk()));
            if own_chunk() < 4 * blocks {
                out[at] = Chunk::reinterpret(eight.low);
                out[at + 4 * blocks] = Chunk::reinterpret(eight.high);
            }
        }
        Encoding::Bytes => store_bytes(&values, own_chunk(), out, row, blocks, comptime!(target.isa)),
    }
}

/// Encodes chunk number `chunk` of the row at `out[row]`, if it has one. Whole teams must make the call.
#[cube]
pub fn store_bytes(
    values: &Array<f32>,
    chunk: usize,
    out: &mut [Chunk],
    row: usize,
    #[comptime] blocks: usize,
    #[comptime] isa: Isa,
) {
    let (codes, scales) = quantize(values, isa);
    let (block, quarter) = (chunk / 4, chunk % 4);
    if block < blocks && quarter != 3 {
        // Lanes 0 and 2 of the block hold its halves.
        let is_half = quarter % 2 == 0;
        out[row + select(is_half, quarter / 2, 2) * blocks + block] = select(is_half, codes, scales);
    }
}

/// Where a row of f16 weights has its chunk number `chunk`.
#[cube]
pub fn chunk_place(chunk: usize) -> usize {
    let (block, quarter) = (chunk / 4, chunk % 4);
    block / ROUND * comptime!(4 * ROUND) + quarter * ROUND + block % ROUND
}

/// An f32 this large has no fraction, and its lowest byte is that of the integer that was added to it.
const ROUNDER: f32 = 12_582_912.0;

/// Four lanes quantise a block. Each gets its own quads followed by its neighbour's, and the block's
/// scale followed by the sums of the two halves.
#[cube]
fn quantize(values: &Array<f32>, #[comptime] isa: Isa) -> (Chunk, Chunk) {
    // As bits, so that a NaN is the largest and gets into the scale.
    let mut largest = 0u32;
    #[unroll]
    for i in 0..8usize {
        largest = largest.max(u32::reinterpret(values[i]) & 0x7fff_ffffu32);
    }
    largest = largest.max(plane_shuffle_xor(largest, 1u32));
    let largest = f32::reinterpret(largest.max(plane_shuffle_xor(largest, 2u32)));
    let (scale, inverse) = (largest * comptime!(1.0f32 / 127.0), 127.0 / largest.max(1e-30));

    let mut codes = Chunk::new(0u32);
    let mut sum = 0i32;
    #[unroll]
    for index in 0..2usize {
        let mut quad = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let code = u32::reinterpret(fma(
                values[comptime!(4 * index + QUAD_ORDER[byte])],
                inverse,
                f32::new(ROUNDER),
            ));
            quad |= (code & 255u32) << comptime!(8 * byte as u32);
        }
        sum = dot4(quad, 0x0101_0101u32, sum, isa);
        codes.insert(index, quad);
        codes.insert(comptime!(index + 2), plane_shuffle_xor(quad, 1u32));
    }
    let half_sum = f32::cast_from(sum + plane_shuffle_xor(sum, 1u32)) * scale;
    let mut scales = Chunk::new(u32::reinterpret(scale));
    scales.insert(1usize, u32::reinterpret(half_sum));
    scales.insert(2usize, u32::reinterpret(plane_shuffle_xor(half_sum, 2u32)));
    (codes, scales)
}

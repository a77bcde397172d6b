//! Transformed activations, encoded as the product for a few tokens reads them.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_layout::{QUAD_ORDER, ROUND, padded_blocks};

use super::input::{Input, Source, UNITS, own_chunk, read};
use crate::chunk::{Chunk, Eight};
use crate::gpu::{Gpu, cubes, slice, units};
use crate::team::{Fold, across_team};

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
    let (chunks, team) = (slice::<u32>(&out, words), gpu.target.team);
    // SAFETY: reads stop at the end of each row, and writes at its last block.
    unsafe { encode::launch_unchecked(&gpu.client, grid, cube, vector, source, chunks, encoding, team) };
    out
}

#[cube(launch_unchecked)]
fn encode<N: Size>(
    source: &Source<N>,
    out: &mut [Chunk],
    #[comptime] encoding: Encoding,
    #[comptime] team: usize,
) {
    let blocks = comptime!(padded_blocks(source.width));
    let row = CUBE_POS_X as usize * comptime!(blocks * encoding.chunks_per_block());
    let values = read(source, own_chunk(), team);
    let (block, quarter) = (own_chunk() / 4, own_chunk() % 4);
    match encoding {
        Encoding::Floats => {
            let (eight, at) = (Eight::read(values.as_slice(), 0usize), row + chunk_place(own_chunk()));
            if block < blocks {
                out[at] = Chunk::reinterpret(eight.low);
                out[at + 4 * blocks] = Chunk::reinterpret(eight.high);
            }
        }
        Encoding::Bytes => {
            let (codes, scales) = quantize(&values);
            if block < blocks && quarter != 3 {
                // Lanes 0 and 2 of the block hold its halves.
                let is_half = quarter % 2 == 0;
                out[row + select(is_half, quarter / 2, 2) * blocks + block] = select(is_half, codes, scales);
            }
        }
    }
}

/// Where a row of f16 weights has its chunk number `chunk`.
#[cube]
pub fn chunk_place(chunk: usize) -> usize {
    let (block, quarter) = (chunk / 4, chunk % 4);
    block / ROUND * comptime!(4 * ROUND) + quarter * ROUND + block % ROUND
}

/// Four lanes quantise a block. Each gets its own quads followed by its neighbour's, and the block's
/// scale followed by the sums of the two halves.
#[cube]
fn quantize(values: &Array<f32>) -> (Chunk, Chunk) {
    let mut largest = 0.0f32;
    let mut poison = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        largest = largest.max(values[i].abs());
        poison += values[i];
    }
    let largest = across_team(largest, 4usize, Fold::Max);
    // `max` and the cast to a code would both hide a NaN: let it into the scale.
    let poison = across_team(poison, 4usize, Fold::Sum);
    let is_nan = (u32::reinterpret(poison) & 0x7fff_ffffu32) > 0x7f80_0000u32;
    let scale = select(is_nan, poison, largest * comptime!(1.0f32 / 127.0));
    let inverse = 127.0 / largest.max(1e-30);

    let mut codes = Chunk::new(0u32);
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..2usize {
        let mut quad = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let code = (values[comptime!(4 * index + QUAD_ORDER[byte])] * inverse).round();
            sum += code;
            quad |= (u32::reinterpret(i32::cast_from(code)) & 255u32) << comptime!(8 * byte as u32);
        }
        codes.insert(index, quad);
        codes.insert(comptime!(index + 2), plane_shuffle_xor(quad, 1u32));
    }
    let half_sum = across_team(sum, 2usize, Fold::Sum) * scale;
    let mut scales = Chunk::new(u32::reinterpret(scale));
    scales.insert(1usize, u32::reinterpret(half_sum));
    scales.insert(2usize, u32::reinterpret(plane_shuffle_xor(half_sum, 2u32)));
    (codes, scales)
}

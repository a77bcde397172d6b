//! Activations on their way into a product: normalised or gated, then encoded as the product reads them.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::chunk::{Chunk, Eight, filled, pack};
use crate::gpu::{Gpu, cubes, slice, units};
use crate::team::{Fold, across_cube, across_team};
use portfire_layout::{QUAD_ORDER, padded_blocks};

const UNITS: usize = 256;

/// What happens to each row before it is used.
#[derive(Clone, Copy)]
pub enum Transform<'a> {
    None,
    RmsNorm {
        weight: &'a Handle,
        epsilon: f32,
    },
    /// The row is `[gate, up]`, and becomes `silu(gate) * up`.
    SiluGate,
}

/// `tokens` rows of f32, each `width` long after its transform.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a Handle,
    pub tokens: usize,
    pub width: usize,
    pub transform: Transform<'a>,
}

/// Rows padded with zeros to whole rounds.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Encoding {
    /// `[token][3][block]`: the two halves of a block's int8 codes, then its scale and each half's sum.
    Bytes,
    /// `[token][8][block]`, so that lanes that take neighbouring blocks read neighbouring chunks.
    Floats,
    /// `[token][column]`.
    Halves,
}

impl Encoding {
    pub fn chunks_per_block(self) -> usize {
        match self {
            Self::Bytes => 3,
            Self::Floats => 8,
            Self::Halves => 4,
        }
    }
}

impl Input<'_> {
    /// The transformed rows, as f32.
    pub fn transformed(&self, gpu: &Gpu) -> Handle {
        let count = self.tokens * self.width;
        let out = gpu.floats(count);
        let (vector, source) = self.source();
        let (grid, cube) = (cubes(self.tokens, self.width.div_ceil(8 * UNITS), 1), units(UNITS));
        let values = slice::<f32>(&out, count);
        // SAFETY: reads and writes stop at the end of each row, and the slices hold every row.
        unsafe {
            transform::launch_unchecked(&gpu.client, grid, cube, vector, source, values, gpu.target.team)
        };
        out
    }

    /// The transformed rows in a buffer with `room` for that many; the rest is left unwritten.
    pub(super) fn encoded(&self, gpu: &Gpu, encoding: Encoding, room: usize) -> Handle {
        let blocks = padded_blocks(self.width);
        let words = room.max(self.tokens) * blocks * encoding.chunks_per_block() * 4;
        let out = gpu.floats(words);
        let (vector, source) = self.source();
        let (grid, cube) = (cubes(self.tokens, (4 * blocks).div_ceil(UNITS), 1), units(UNITS));
        let chunks = slice::<u32>(&out, words);
        // SAFETY: reads stop at the end of each row, and writes at its last block.
        unsafe {
            encode::launch_unchecked(
                &gpu.client,
                grid,
                cube,
                vector,
                source,
                chunks,
                encoding,
                gpu.target.team,
            )
        };
        out
    }

    fn source<N: Size>(&self) -> (usize, SourceLaunch<N>) {
        let gated = matches!(self.transform, Transform::SiluGate);
        let values = slice::<f32>(self.values, self.tokens * self.width * if gated { 2 } else { 1 });
        let (weight, epsilon) = match self.transform {
            Transform::RmsNorm { weight, epsilon } => (Some(slice::<f32>(weight, self.width)), epsilon),
            _ => (None, 0.0),
        };
        let vector = if self.width.is_multiple_of(4) { 4 } else { 1 };
        (vector, SourceLaunch::new(values, weight.into(), epsilon, gated, self.width))
    }
}

#[derive(CubeLaunch, CubeType)]
struct Source<N: Size> {
    values: Box<[Vector<f32, N>]>,
    norm_weight: ComptimeOption<Box<[Vector<f32, N>]>>,
    epsilon: f32,
    #[cube(comptime)]
    gated: bool,
    #[cube(comptime)]
    width: usize,
}

/// Values `8 * chunk..8 * chunk + 8` of this cube's token, with zeros past the end of the row.
#[cube]
fn read<N: Size>(source: &Source<N>, chunk: usize, #[comptime] team: usize) -> Array<f32> {
    let vector = N::value().comptime();
    let length = comptime!(source.width / vector);
    let row = CUBE_POS_X as usize * comptime!(if source.gated { 2 * length } else { length });
    let mut values = filled(8usize, 0.0);
    #[unroll]
    for i in 0..comptime!(8 / vector) {
        let at = chunk * comptime!(8 / vector) + i;
        let inside = at.min(length - 1);
        let x = source.values[row + inside];
        let factor = #[comptime]
        match &source.norm_weight {
            ComptimeOption::Some(weight) => weight[inside],
            ComptimeOption::None => Vector::new(1.0f32),
        };
        let x = if comptime!(source.gated) {
            x / (Vector::new(1.0f32) + (-x).exp()) * source.values[row + length + inside]
        } else {
            x * factor
        };
        #[unroll]
        for e in 0..vector {
            values[i * vector + e] = select(at < length, x.extract(e), 0.0);
        }
    }
    if comptime!(source.norm_weight.is_some()) {
        // Each cube sums the whole row: that is quicker than a kernel of its own would be.
        let mut squares = 0.0f32;
        #[unroll]
        for i in 0..comptime!(length.div_ceil(UNITS)) {
            let at = i * UNITS + UNIT_POS as usize;
            let x = source.values[row + at.min(length - 1)];
            #[unroll]
            for e in 0..vector {
                squares += select(at < length, x.extract(e) * x.extract(e), 0.0);
            }
        }
        let mean = across_cube(squares, UNITS, team, Fold::Sum) * comptime!(1.0 / source.width as f32);
        let scale = (mean + source.epsilon).inverse_sqrt();
        #[unroll]
        for i in 0..8usize {
            values[i] *= scale;
        }
    }
    values
}

#[cube]
fn own_chunk() -> usize {
    CUBE_POS_Y as usize * UNITS + UNIT_POS as usize
}

#[cube(launch_unchecked)]
fn transform<N: Size>(source: &Source<N>, out: &mut [f32], #[comptime] team: usize) {
    let values = read(source, own_chunk(), team);
    #[unroll]
    for i in 0..8usize {
        let column = own_chunk() * 8 + i;
        if column < source.width {
            out[CUBE_POS_X as usize * source.width + column] = values[i];
        }
    }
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
        Encoding::Halves => {
            if block < blocks {
                out[row + own_chunk()] = pack(&Eight::read(values.as_slice(), 0usize));
            }
        }
        Encoding::Floats => {
            let eight = Eight::read(values.as_slice(), 0usize);
            if block < blocks {
                out[row + 2 * quarter * blocks + block] = Chunk::reinterpret(eight.low);
                out[row + (2 * quarter + 1) * blocks + block] = Chunk::reinterpret(eight.high);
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

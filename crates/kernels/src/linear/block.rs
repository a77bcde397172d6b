//! Reading blocks of weights on the card. `portfire-layout` describes the bytes.
//!
//! A kernel keeps its blocks in one array of words, `Layout::registers` for each, and names them by `slot`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;
use portfire_formats::DType;

use crate::chunk::{Chunk, Halves};
use crate::gpu::{Isa, slice};
use crate::vendor::mask_and_set;
use portfire_layout::{Layout, ROUND};

/// One buffer of rows, seen at three widths.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    chunks: Box<[Chunk]>,
    words: Box<[u32]>,
    shorts: Box<[u16]>,
    pub count: u32,
}

pub fn rows_argument(bytes: &Handle, count: usize, layout: Layout) -> RowsLaunch {
    let size = count * layout.row_bytes();
    let [chunks, words] = [(); 2].map(|()| slice::<u32>(bytes, size / 4));
    RowsLaunch::new(chunks, words, slice::<u16>(bytes, size / 2), count as u32)
}

#[cube]
pub fn new_blocks(#[comptime] count: usize, #[comptime] layout: Layout) -> Array<u32> {
    Array::<u32>::new(comptime!(count * layout.registers()))
}

#[cube]
pub fn load_chunk(
    rows: &Rows,
    row: usize,
    block: usize,
    #[comptime] chunk: usize,
    blocks: &mut Array<u32>,
    #[comptime] slot: usize,
    #[comptime] layout: Layout,
) {
    let in_row = block / ROUND * comptime!(layout.chunks * ROUND) + block % ROUND;
    let codes = rows.chunks[row * comptime!(layout.row_bytes() / 16) + in_row + comptime!(chunk * ROUND)];
    #[unroll]
    for word in 0..4usize {
        blocks[comptime!(slot * layout.registers() + 4 * chunk + word)] = codes.extract(word);
    }
}

#[cube]
pub fn load_block(
    rows: &Rows,
    row: usize,
    block: usize,
    blocks: &mut Array<u32>,
    #[comptime] slot: usize,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for chunk in 0..comptime!(layout.chunks) {
        load_chunk(rows, row, block, chunk, blocks, slot, layout);
    }
    let first_word = row * comptime!(layout.row_bytes() / 4);
    let end = comptime!((slot + 1) * layout.registers());
    #[unroll]
    for word in 0..comptime!(layout.high_words) {
        let at = first_word + block * layout.high_words + comptime!(layout.high_at() / 4 + word);
        blocks[comptime!(end - 2 - layout.high_words + word)] = rows.words[at];
    }
    blocks[end - 2] = if comptime!(layout.has_short) {
        u32::cast_from(rows.shorts[2 * first_word + block + comptime!(layout.shorts_at() / 2)])
    } else {
        0u32.runtime()
    };
    blocks[end - 1] = if comptime!(layout.pair_blocks > 0) {
        rows.words[first_word + block / layout.pair_blocks + comptime!(layout.pairs_at() / 4)]
    } else {
        0u32.runtime()
    };
}

/// The unsigned codes of weights `4 * index..4 * index + 4`.
#[cube]
pub fn quad(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] index: usize,
    #[comptime] layout: Layout,
) -> u32 {
    let at = comptime!(slot * layout.registers());
    if comptime!(layout.chunks == 2) {
        blocks[at + index]
    } else {
        let low = (blocks[comptime!(at + index / 2)] >> comptime!(4 * (index as u32 % 2))) & 0x0f0f_0f0fu32;
        let bits = comptime!(layout.high_words);
        if comptime!(bits == 0) {
            low
        } else {
            let high = blocks[comptime!(at + 4 + index * bits / 8)] >> comptime!((index * bits % 8) as u32);
            low | ((high << 4u32) & comptime!(0x1010_1010u32 * ((1u32 << bits) - 1)))
        }
    }
}

/// A weight is `scale * (code - zero) + minimum`. Only Q6_K has another scale in a block's second half.
#[cube]
pub fn scale(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let end = comptime!((slot + 1) * layout.registers());
    let short = blocks[end - 2];
    let shared = f16_at(blocks[end - 1], 0usize);
    match comptime!(layout.dtype) {
        DType::Q4_1 | DType::Q5_1 => shared,
        DType::Q4K | DType::Q5K => shared * f32::cast_from(short & 255u32),
        DType::Q6K => {
            shared * f32::cast_from(i32::reinterpret(short << comptime!(24 - 8 * half as u32)) >> 24i32)
        }
        _ => f16_at(short, 0usize),
    }
}

#[cube]
pub fn minimum(blocks: &Array<u32>, #[comptime] slot: usize, #[comptime] layout: Layout) -> f32 {
    let end = comptime!((slot + 1) * layout.registers());
    let shared = f16_at(blocks[end - 1], 1usize);
    if comptime!(layout.has_short) { -shared * f32::cast_from(blocks[end - 2] >> 8u32) } else { shared }
}

#[cube]
pub fn f16_at(word: u32, #[comptime] half: usize) -> f32 {
    f32::cast_from(Halves::reinterpret(word).extract(half))
}

/// Weights `8 * index..8 * index + 8` of a block of f16.
#[cube]
pub fn dense_chunk(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] index: usize,
    #[comptime] layout: Layout,
) -> Chunk {
    let at = comptime!(slot * layout.registers() + 4 * index);
    let mut chunk = Chunk::new(blocks[at]);
    #[unroll]
    for word in 1..4usize {
        chunk.insert(word, blocks[at + word]);
    }
    chunk
}

/// Weights `8 * index..8 * index + 8` of a quantised block, as f16.
///
/// 0x6400 is 1024 as an f16, whose lowest bit is worth 1: a code needs no conversion, only those bits set.
/// In 0x5400, which is 64, the same holds of a code four bits up, which saves a shift.
#[cube]
pub fn dequantize(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] index: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> Chunk {
    let scale = Halves::new(f16::cast_from(scale(blocks, slot, comptime!(index / 2), layout)));
    let mut offset = Halves::new(f16::new(0.0));
    if comptime!(layout.has_minimum()) {
        offset = Halves::new(f16::cast_from(minimum(blocks, slot, layout)));
    }
    let is_nibbles = comptime!(layout.chunks == 1 && layout.high_words == 0);
    let mut chunk = Chunk::new(0u32);
    #[unroll]
    for half in 0..2usize {
        let (mask, bits, base) = comptime!(match (is_nibbles, half) {
            (true, 0) => (0x000f_000fu32, 0x6400_6400u32, 1024.0f32),
            (true, _) => (0x00f0_00f0, 0x5400_5400, 64.0),
            (false, _) => (0x00ff_00ff, 0x6400_6400, 1024.0),
        });
        let codes = if is_nibbles {
            blocks[comptime!(slot * layout.registers() + index)]
        } else {
            quad(blocks, slot, comptime!(2 * index + half), layout)
        };
        let zero = Halves::new(f16::new(comptime!(base + layout.zero as f32)));
        #[unroll]
        for pair in 0..2usize {
            let centred =
                Halves::reinterpret(mask_and_set(codes >> comptime!(8 * pair as u32), mask, bits, isa))
                    - zero;
            let weights =
                if comptime!(layout.has_minimum()) { fma(centred, scale, offset) } else { centred * scale };
            chunk.insert(comptime!(2 * half + pair), u32::reinterpret(weights));
        }
    }
    chunk
}

//! Reading blocks of weights on the card. `portfire-layout` describes the bytes.
//!
//! A kernel keeps its blocks in one array of words, `Layout::registers` for each, and names them by `slot`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;
use portfire_core::DType;
use portfire_core::blocks::{Scheme, SubField};

use crate::chunk::{Chunk, Halves};
use crate::gpu::slice;
use crate::target::Isa;
use crate::vendor::{mask_and_set, pick_by_nibbles, pick_bytes, set_aside, stream_chunk, stream_scalar};
use portfire_layout::{Layout, ROUND};

/// One buffer of rows, seen at three widths.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    chunks: Box<[Chunk]>,
    words: Box<[u32]>,
    shorts: Box<[u16]>,
    /// In each matrix.
    pub count: u32,
    /// Whether a product takes its rows from each half of the matrix in turn, as a gate pairs them.
    #[cube(comptime)]
    pub is_paired: bool,
    /// Whose instructions stream the weights.
    #[cube(comptime)]
    isa: Isa,
}

#[cube]
impl Rows {
    /// Copies of a chunk and of blocks that have been loaded. See `vendor::set_aside`.
    pub fn set_chunk_aside(&self, chunk: Chunk) -> Chunk {
        let mut copy = chunk;
        #[unroll]
        for word in 0..4usize {
            copy.insert(word, set_aside(chunk.extract(word), self.count, comptime!(self.isa)));
        }
        copy
    }

    pub fn set_aside(
        &self,
        blocks: &Array<u32>,
        #[comptime] count: usize,
        #[comptime] layout: Layout,
    ) -> Array<u32> {
        let mut copy = new_blocks(count, layout);
        #[unroll]
        for i in 0..comptime!(count * layout.registers()) {
            // Weights of f16 are operands as they are, so they are set aside where they are used.
            let is_copied = comptime!(!layout.is_dense() && is_loaded(layout, i % layout.registers()));
            copy[i] =
                if is_copied { set_aside(blocks[i], self.count, comptime!(self.isa)) } else { blocks[i] };
        }
        copy
    }

    /// Where a product's row number `row` lies. Those past the last repeat it.
    pub fn place(&self, row: usize) -> usize {
        let (row, count) = (row.min(self.count as usize - 1), self.count as usize);
        if comptime!(self.is_paired) { row / 2 + row % 2 * (count / 2) } else { row }
    }
}

pub fn rows_argument(
    bytes: &Handle,
    [matrices, count]: [usize; 2],
    layout: Layout,
    is_paired: bool,
    isa: Isa,
) -> RowsLaunch {
    let size = matrices * count * layout.row_bytes();
    let [chunks, words] = [(); 2].map(|()| slice::<u32>(bytes, size / 4));
    RowsLaunch::new(chunks, words, slice::<u16>(bytes, size / 2), count as u32, is_paired, isa)
}

#[cube]
pub fn new_blocks(#[comptime] count: usize, #[comptime] layout: Layout) -> Array<u32> {
    Array::<u32>::new(comptime!(count * layout.registers()))
}

/// Of the row that lies `below` rows after `row`.
#[cube]
pub fn load_chunk(
    rows: &Rows,
    row: usize,
    #[comptime] below: usize,
    block: usize,
    #[comptime] chunk: usize,
    blocks: &mut Array<u32>,
    #[comptime] slot: usize,
    #[comptime] layout: Layout,
) {
    let (row_chunks, isa) = comptime!((layout.row_bytes() / 16, rows.isa));
    let at = row * row_chunks + block / ROUND * comptime!(layout.chunks * ROUND) + block % ROUND;
    let codes = stream_chunk(&rows.chunks, at, comptime!(below * row_chunks + chunk * ROUND), isa);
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
    load_block_below(rows, row, 0usize, block, blocks, slot, layout);
}

#[cube]
pub fn load_block_below(
    rows: &Rows,
    row: usize,
    #[comptime] below: usize,
    block: usize,
    blocks: &mut Array<u32>,
    #[comptime] slot: usize,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for chunk in 0..comptime!(layout.chunks) {
        load_chunk(rows, row, below, block, chunk, blocks, slot, layout);
    }
    let first_word = row * comptime!(layout.row_bytes() / 4);
    let (end, bytes, isa) =
        comptime!(((slot + 1) * layout.registers(), below * layout.row_bytes(), rows.isa));
    #[unroll]
    for word in 0..comptime!(layout.high_words) {
        let (at, skip) =
            (first_word + block * layout.high_words, comptime!((bytes + layout.high_at()) / 4 + word));
        blocks[comptime!(end - 2 - layout.high_words + word)] =
            stream_scalar::<u32>(&rows.words, at, skip, 32usize, isa);
    }
    blocks[end - 2] = if comptime!(layout.has_short) {
        let skip = comptime!((bytes + layout.shorts_at()) / 2);
        stream_scalar::<u16>(&rows.shorts, 2 * first_word + block, skip, 16usize, isa)
    } else {
        0u32.runtime()
    };
    blocks[end - 1] = if comptime!(layout.pair_blocks > 0) {
        let skip = comptime!((bytes + layout.pairs_at()) / 4);
        stream_scalar::<u32>(&rows.words, first_word + block / layout.pair_blocks, skip, 32usize, isa)
    } else {
        0u32.runtime()
    };
}

fn is_loaded(layout: Layout, register: usize) -> bool {
    match layout.registers() - register {
        1 => layout.pair_blocks > 0,
        2 => layout.has_short,
        _ => true,
    }
}

/// The registers that a block's loads fill.
pub fn loaded_words(layout: Layout) -> usize {
    (0..layout.registers()).filter(|&register| is_loaded(layout, register)).count()
}

pub fn scheme(layout: Layout) -> Scheme {
    layout.scheme.expect("only quantised weights have codes")
}

/// Whether `quad` gives whole bytes, which overflow a signed one.
pub fn has_byte_codes(layout: Layout) -> bool {
    scheme(layout).bits == 8 || scheme(layout).table.is_some()
}

/// The code that `quad` gives for a zero weight.
pub fn zero_code(layout: Layout) -> f32 {
    if has_byte_codes(layout) { 128.0 } else { layout.zero as f32 }
}

/// The unsigned codes of weights `4 * index..4 * index + 4`. Those of a table are looked up. Whole bytes may be asked
/// for as signed ones.
#[cube]
pub fn quad(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] index: usize,
    #[comptime] is_signed: bool,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> u32 {
    let (at, scheme) = comptime!((slot * layout.registers(), scheme(layout)));
    let table = comptime!(table_words(scheme, is_signed));
    if comptime!(scheme.bits == 8) {
        blocks[at + index] ^ comptime!(if is_signed { 0x8080_8080u32 } else { 0 })
    } else if comptime!(scheme.bits == 4 && scheme.table.is_some() && isa == Isa::Nvidia) {
        look_up_nibbles(blocks[comptime!(at + index / 2)], comptime!(index % 2), table)
    } else {
        let (low, high) = comptime!((scheme.planes()[0], scheme.planes()[1]));
        let mut codes = (blocks[comptime!(at + low.word(index))] >> comptime!(low.shift(index) as u32))
            & comptime!(low.mask());
        if comptime!(high.bits > 0) {
            let bits = blocks[comptime!(at + high.word(index))] >> comptime!(high.shift(index) as u32);
            codes |= (bits << comptime!(high.first_bit as u32)) & comptime!(high.mask() << high.first_bit);
        }
        if comptime!(scheme.table.is_some()) { look_up(codes, table, isa) } else { codes }
    }
}

/// Unless they are signed, its entries are raised by 128.
fn table_words(scheme: Scheme, is_signed: bool) -> [u32; 4] {
    let entry = |entry: i8| entry.cast_unsigned() ^ if is_signed { 0 } else { 128 };
    bytemuck::cast(scheme.table.unwrap_or_default().map(entry))
}

#[cube]
fn look_up(codes: u32, #[comptime] table: [u32; 4], #[comptime] isa: Isa) -> u32 {
    let indices = codes & 0x0707_0707u32;
    let is_high = ((codes >> 3u32) & 0x0101_0101u32) * 255u32;
    (pick_bytes(comptime!(table[0]), comptime!(table[1]), indices, isa) & (is_high ^ 0xffff_ffffu32))
        | (pick_bytes(comptime!(table[2]), comptime!(table[3]), indices, isa) & is_high)
}

/// The low or the high `nibble` of each byte. Both are looked up as they lie, so two calls share all but their last step.
#[cube]
fn look_up_nibbles(word: u32, #[comptime] nibble: usize, #[comptime] table: [u32; 4]) -> u32 {
    let indices = word & 0x7777_7777u32;
    let sides = mask_and_set(word >> 1u32, 0x4444_4444u32, 0x3210_3210u32, Isa::Nvidia);
    // In an array, since `gpu_asm!` would take the address of a variable that another has set.
    let mut found = Array::<u32>::new(4usize);
    #[unroll]
    for half in 0..2usize {
        let shift = comptime!(16 * half as u32);
        found[2] = pick_by_nibbles(comptime!(table[0]), comptime!(table[1]), indices >> shift);
        found[3] = pick_by_nibbles(comptime!(table[2]), comptime!(table[3]), indices >> shift);
        found[half] = pick_by_nibbles(found[2], found[3], sides >> shift);
    }
    pick_by_nibbles(found[0], found[1], comptime!([0x6420u32, 0x7531][nibble]))
}

#[cube]
fn sub_field(short: u32, #[comptime] field: SubField) -> f32 {
    if comptime!(field.signed) {
        let at_top = i32::reinterpret(short << comptime!((32 - field.shift - field.bits) as u32));
        f32::cast_from(at_top >> comptime!(32 - field.bits as i32))
    } else {
        f32::cast_from((short >> comptime!(field.shift as u32)) & comptime!((1u32 << field.bits) - 1))
    }
}

/// A weight in that `half` of its block is `scale * (code - zero) + minimum`.
#[cube]
pub fn scale(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let (end, field) = comptime!(((slot + 1) * layout.registers(), scheme(layout).sub_scale(half)));
    let whole = f16_at(blocks[comptime!(if layout.pair_blocks > 0 { end - 1 } else { end - 2 })], 0usize);
    if comptime!(field.is_some()) {
        whole * sub_field(blocks[end - 2], comptime!(field.unwrap()))
    } else {
        whole
    }
}

#[cube]
pub fn minimum(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let (end, field) = comptime!(((slot + 1) * layout.registers(), scheme(layout).sub_minimum(half)));
    let whole = f16_at(blocks[end - 1], 1usize);
    if comptime!(field.is_some()) {
        -whole * sub_field(blocks[end - 2], comptime!(field.unwrap()))
    } else {
        whole
    }
}

/// Both as f16, and each twice over.
#[cube]
fn scale_and_minimum(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> (Halves, Halves) {
    if comptime!(matches!(layout.dtype, DType::Q4K | DType::Q5K)) {
        // The short's two bytes become f16 as codes do, and one product scales both.
        let end = comptime!((slot + 1) * layout.registers());
        let raised = Halves::reinterpret(pick_bytes(blocks[end - 2], 0x64u32, 0x0401_0400u32, isa));
        let both = (raised - Halves::new(f16::new(1024.0))) * Halves::reinterpret(blocks[end - 1]);
        (Halves::new(both.extract(0usize)), -Halves::new(both.extract(1usize)))
    } else {
        let offset = if comptime!(layout.has_minimum()) {
            minimum(blocks, slot, half, layout)
        } else {
            0.0f32.runtime()
        };
        (Halves::new(f16::cast_from(scale(blocks, slot, half, layout))), Halves::new(f16::cast_from(offset)))
    }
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

/// Weights `8 * index..8 * index + 8` of any block, as f16.
#[cube]
pub fn as_halves(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] index: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> Chunk {
    if comptime!(layout.is_dense()) {
        dense_chunk(blocks, slot, index, layout)
    } else {
        dequantize(blocks, slot, index, layout, isa)
    }
}

/// Those of a quantised block.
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
    let (scale, offset) = scale_and_minimum(blocks, slot, comptime!(index / 2), layout, isa);
    let is_nibbles = comptime!(scheme(layout).bits == 4 && !has_byte_codes(layout));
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
            quad(blocks, slot, comptime!(2 * index + half), false, layout, isa)
        };
        let zero = Halves::new(f16::new(comptime!(base + zero_code(layout))));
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

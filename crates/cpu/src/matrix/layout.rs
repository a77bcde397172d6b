//! Where a strip keeps block-quantised weights.
//!
//! A strip is a run of blocks. Every field below is an array with an entry for each of the 16 rows:
//!
//! ```text
//! block   scale: f16, min: f16 (some types), then 1 or 8 groups
//! group   two sub-scales: u8 (K types), then `bits` words: u32
//! ```
//!
//! A quad is four neighbouring codes, a byte each. Words 0 to 3 hold the low nibbles of two quads each. The
//! other words hold the remaining bits of the eight quads, from bit 0 of each byte upwards.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::f16;
use portfire_formats::DType;
use portfire_formats::blocks::{Group, unpack};

use super::STRIP;

pub const QUADS: usize = Group::LEN / 4;
/// A one in each byte of a word.
pub const BYTE_ONES: u32 = 0x0101_0101;

/// The bytes of a field of f16, and of a word.
pub const HALF_BYTES: usize = 2 * STRIP;
pub const WORD_BYTES: usize = 4 * STRIP;

#[derive(Clone, Copy)]
pub struct Layout {
    dtype: DType,
    pub bits: usize,
    /// Without a minimum, the middle code stands for zero.
    pub has_min: bool,
    pub has_subs: bool,
}

/// Some bits of each code of a quad: the word that holds them, and their place in each of its bytes.
#[derive(Clone, Copy)]
pub struct Field {
    pub word: usize,
    pub shift: usize,
    /// Selects the bits, once they are shifted down.
    pub mask: u32,
}

impl Layout {
    /// `None` for the dense types.
    pub const fn of(dtype: DType) -> Option<Self> {
        let (bits, has_min, has_subs) = match dtype {
            DType::Q4_0 => (4, false, false),
            DType::Q4_1 => (4, true, false),
            DType::Q5_0 => (5, false, false),
            DType::Q5_1 => (5, true, false),
            DType::Q8_0 => (8, false, false),
            DType::Q4K => (4, true, true),
            DType::Q5K => (5, true, true),
            DType::Q6K => (6, false, true),
            DType::F32 | DType::F16 | DType::BF16 => return None,
        };
        Some(Self { dtype, bits, has_min, has_subs })
    }

    #[inline(always)]
    pub const fn groups(self) -> usize {
        if self.has_subs { 8 } else { 1 }
    }

    /// The bytes of a block before its groups.
    #[inline(always)]
    pub const fn head_bytes(self) -> usize {
        if self.has_min { 2 * HALF_BYTES } else { HALF_BYTES }
    }

    /// The bytes of a group before its words.
    #[inline(always)]
    pub const fn sub_bytes(self) -> usize {
        if self.has_subs { 2 * STRIP } else { 0 }
    }

    #[inline(always)]
    pub const fn group_bytes(self) -> usize {
        self.sub_bytes() + self.bits * WORD_BYTES
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        self.head_bytes() + self.groups() * self.group_bytes()
    }

    #[inline(always)]
    pub const fn middle_code(self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    #[inline(always)]
    pub const fn low_bits(quad: usize) -> Field {
        Field { word: quad / 2, shift: quad % 2 * 4, mask: 15 * BYTE_ONES }
    }

    /// Empty for codes of four bits.
    #[inline(always)]
    pub const fn high_bits(self, quad: usize) -> Field {
        let bits = self.bits - 4;
        Field { word: 4 + quad * bits / 8, shift: quad * bits % 8, mask: ((1 << bits) - 1) * BYTE_ONES }
    }

    /// Puts a row, as a file stores it, in its lane of a strip.
    pub fn write_row(self, row: &[u8], lane: usize, strip: &mut [u8]) {
        let mut groups = vec![Group::default(); strip.len() / self.block_bytes() * self.groups()];
        unpack(self.dtype, row, &mut groups);
        for (block, groups) in strip.chunks_exact_mut(self.block_bytes()).zip(groups.chunks(self.groups())) {
            let (head, body) = block.split_at_mut(self.head_bytes());
            put(cast_slice_mut(head), lane, [groups[0].scale, groups[0].min]);
            for (bytes, group) in body.chunks_exact_mut(self.group_bytes()).zip(groups) {
                let (subs, words) = bytes.split_at_mut(self.sub_bytes());
                put(subs, lane, group.sub);
                put(cast_slice_mut(words), lane, self.words(cast(group.codes)));
            }
        }
    }

    pub fn read_row(self, strip: &[u8], lane: usize, out: &mut [f32]) {
        let outs = out.as_chunks_mut::<{ Group::LEN }>().0.chunks_mut(self.groups());
        for (block, outs) in strip.chunks_exact(self.block_bytes()).zip(outs) {
            let (head, body) = block.split_at(self.head_bytes());
            let [scale, min] = get(cast_slice(head), lane).map(f16::to_f32);
            for (bytes, out) in body.chunks_exact(self.group_bytes()).zip(outs) {
                let (subs, words) = bytes.split_at(self.sub_bytes());
                let subs = get::<u8, 2>(subs, lane).map(|sub| f32::from(sub as i8));
                let codes: [u8; Group::LEN] = cast(self.quads(get(cast_slice(words), lane)));
                for (i, (out, code)) in out.iter_mut().zip(codes.map(f32::from)).enumerate() {
                    *out = match (self.has_min, self.has_subs) {
                        (false, false) => scale * (code - self.middle_code()),
                        (false, true) => scale * subs[i / 16] * (code - self.middle_code()),
                        (true, false) => scale * code + min,
                        (true, true) => scale * subs[0] * code - min * subs[1],
                    };
                }
            }
        }
    }

    fn words(self, quads: [u32; QUADS]) -> [u32; 8] {
        let mut words = [0; 8];
        for (quad, codes) in quads.into_iter().enumerate() {
            for (field, bits) in [(Self::low_bits(quad), codes), (self.high_bits(quad), codes >> 4)] {
                words[field.word] |= (bits & field.mask) << field.shift;
            }
        }
        words
    }

    fn quads(self, words: [u32; 8]) -> [u32; QUADS] {
        let read = |field: Field| (words[field.word] >> field.shift) & field.mask;
        std::array::from_fn(|quad| read(Self::low_bits(quad)) | (read(self.high_bits(quad)) << 4))
    }
}

/// Writes one row's entry in as many fields as there are.
fn put<T: Copy, const N: usize>(fields: &mut [T], lane: usize, values: [T; N]) {
    fields.chunks_exact_mut(STRIP).zip(values).for_each(|(field, value)| field[lane] = value);
}

/// Reads one row's entries, with zeros for the fields that the type lacks.
fn get<T: Copy + Default, const N: usize>(fields: &[T], lane: usize) -> [T; N] {
    std::array::from_fn(|field| fields.get(field * STRIP + lane).copied().unwrap_or_default())
}

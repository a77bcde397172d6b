//! Where a strip keeps block-quantised weights.
//!
//! A strip is a run of blocks. Every field below is an array with an entry for each of the 16 rows:
//!
//! ```text
//! block   scale: f16, min: f16 (some types), then 1 or 8 groups
//! group   up to two bytes of sub-scales, then the planes of its codes: `bits` words of u32
//! ```
//!
//! Codes of eight bits have no planes: a word is a quad, and its bytes are signed.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use portfire_core::DType;
use portfire_core::blocks::{Group, Scheme, unpack};

use super::STRIP;

/// The bytes of a field of f16, and of a word.
pub const HALF_BYTES: usize = 2 * STRIP;
pub const WORD_BYTES: usize = 4 * STRIP;
/// Turns four signed bytes into unsigned ones that are 128 higher, and back.
pub const SIGNS: u32 = 0x8080_8080;

#[derive(Clone, Copy)]
pub struct Layout {
    dtype: DType,
    pub scheme: Scheme,
}

impl Layout {
    /// `None` for the dense types.
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype.scheme() {
            Some(scheme) => Some(Self { dtype, scheme }),
            None => None,
        }
    }

    #[inline(always)]
    pub const fn groups(self) -> usize {
        self.scheme.groups()
    }

    /// The bytes of a block before its groups.
    #[inline(always)]
    pub const fn head_bytes(self) -> usize {
        if self.scheme.has_minimum { 2 * HALF_BYTES } else { HALF_BYTES }
    }

    /// The bytes of a group before its words.
    #[inline(always)]
    pub const fn sub_bytes(self) -> usize {
        self.scheme.sub_bytes() * STRIP
    }

    #[inline(always)]
    pub const fn group_bytes(self) -> usize {
        self.sub_bytes() + self.scheme.bits * WORD_BYTES
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        self.head_bytes() + self.groups() * self.group_bytes()
    }

    fn to_words(self, quads: [u32; 8]) -> [u32; 8] {
        if self.scheme.bits == 8 { quads.map(|quad| quad ^ SIGNS) } else { self.scheme.to_planes(quads) }
    }

    fn to_quads(self, words: [u32; 8]) -> [u32; 8] {
        if self.scheme.bits == 8 { words.map(|word| word ^ SIGNS) } else { self.scheme.to_quads(words) }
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
                put(cast_slice_mut(words), lane, self.to_words(cast(group.codes)));
            }
        }
    }

    pub fn read_row(self, strip: &[u8], lane: usize, out: &mut [f32]) {
        let outs = out.as_chunks_mut::<{ Group::LEN }>().0.chunks_mut(self.groups());
        for (block, outs) in strip.chunks_exact(self.block_bytes()).zip(outs) {
            let (head, body) = block.split_at(self.head_bytes());
            let [scale, min] = get(cast_slice(head), lane);
            for (bytes, out) in body.chunks_exact(self.group_bytes()).zip(outs) {
                let (subs, words) = bytes.split_at(self.sub_bytes());
                let codes = cast(self.to_quads(get(cast_slice(words), lane)));
                *out = self.scheme.weights(&Group { codes, scale, min, sub: get(subs, lane) });
            }
        }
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

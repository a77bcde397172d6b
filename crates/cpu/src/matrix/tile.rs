//! Cuts a product into tiles of one strip and a few tokens, whose sums stay in registers.

use std::ops::Range;

use super::{PANELS, Part, STRIP};
use crate::memory::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// How far ahead of a tile its weights are fetched. The processor's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;

/// A rectangle of the output, which no other task overlaps.
pub struct Task<'a> {
    pub part: &'a Part,
    pub strips: Range<usize>,
    pub tokens: Range<usize>,
    pub out: &'a Disjoint<'a, f32>,
    pub out_width: usize,
}

/// The activations, and the way to multiply them by one type of weight.
pub trait Tile {
    /// The most tokens that the registers hold: 4 or 6.
    const TOKENS: usize;

    /// The products of a strip and the `T` tokens from `token` on.
    fn multiply<S: Simd, const T: usize>(&self, s: S, strip: &[u8], token: usize)
    -> [[S::Floats; PANELS]; T];
}

/// About `tokens`, in whole tiles of either size, and enough to repay reading the weights.
pub fn whole_tiles(tokens: usize) -> usize {
    tokens.clamp(24, 132) / 12 * 12
}

/// Asks for the weights that will be needed a little after `bytes`.
#[inline(always)]
pub fn prefetch_beyond<S: Simd>(s: S, bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(CACHE_LINE) {
        s.prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
    }
}

pub struct Tiled<'a, K>(pub &'a Task<'a>, pub K);

impl<K: Tile> Kernel for Tiled<'_, K> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Task { strips, tokens, .. } = self.0;
        for strip in strips.clone() {
            let mut token = tokens.start;
            while token < tokens.end {
                token += match tokens.end - token {
                    6.. if K::TOKENS == 6 => self.add_tile::<S, 6>(s, strip, token),
                    4.. => self.add_tile::<S, 4>(s, strip, token),
                    2.. => self.add_tile::<S, 2>(s, strip, token),
                    _ => self.add_tile::<S, 1>(s, strip, token),
                };
            }
        }
    }
}

impl<K: Tile> Tiled<'_, K> {
    /// Returns the number of tokens done.
    #[inline(always)]
    fn add_tile<S: Simd, const T: usize>(&self, s: S, strip: usize, token: usize) -> usize {
        let Self(Task { part, out, out_width, .. }, tile) = self;
        let sums = tile.multiply::<S, T>(s, part.strip(strip), token);
        let rows = STRIP.min(part.rows - strip * STRIP);
        for (offset, sums) in sums.into_iter().enumerate() {
            let start = (token + offset) * out_width + part.first_row + strip * STRIP;
            // SAFETY: these rows of this token lie in the task's own rectangle.
            let out = unsafe { out.slice(start..start + rows) };
            if rows == STRIP {
                for (out, sum) in out.as_chunks_mut::<LANES>().0.iter_mut().zip(sums) {
                    *out = s.lanes(s.add(s.load(out), sum));
                }
            } else {
                let sums: [f32; STRIP] = bytemuck::cast(sums);
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
            }
        }
        T
    }
}

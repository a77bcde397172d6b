//! F32, F16 and BF16 weights. A strip holds one column after another.

use bytemuck::pod_read_unaligned as read;
use portfire_core::DType;
use portfire_core::blocks::dequantize;

use super::STRIP;
use super::tile::{Sums, Task, Tile, Tiled, prefetch_beyond};
use crate::simd::{Isa, Simd};

pub fn write_row(dtype: DType, row: &[u8], lane: usize, strip: &mut [u8]) {
    fn scatter<const BYTES: usize>(row: &[u8], lane: usize, strip: &mut [u8]) {
        let columns = strip.as_chunks_mut::<BYTES>().0.chunks_exact_mut(STRIP);
        columns.zip(row.as_chunks().0).for_each(|(column, weight)| column[lane] = *weight);
    }
    if dtype == DType::F32 { scatter::<4>(row, lane, strip) } else { scatter::<2>(row, lane, strip) }
}

pub fn read_row(dtype: DType, strip: &[u8], lane: usize, out: &mut [f32]) {
    fn gather<const BYTES: usize>(strip: &[u8], lane: usize) -> Vec<u8> {
        let columns = strip.as_chunks::<BYTES>().0.chunks_exact(STRIP);
        columns.flat_map(|column| column[lane]).collect()
    }
    let row = if dtype == DType::F32 { gather::<4>(strip, lane) } else { gather::<2>(strip, lane) };
    dequantize(dtype, &row, out);
}

pub fn multiply(isa: Isa, task: &Task, x: &[f32], columns: usize) {
    match task.part.dtype {
        DType::F32 => isa.run(Tiled(task, Dense::<4, false> { x, columns })),
        DType::F16 => isa.run(Tiled(task, Dense::<2, false> { x, columns })),
        DType::BF16 => isa.run(Tiled(task, Dense::<2, true> { x, columns })),
        dtype => unreachable!("{dtype} is not dense"),
    }
}

struct Dense<'a, const BYTES: usize, const BF16: bool> {
    x: &'a [f32],
    columns: usize,
}

impl<const BYTES: usize, const BF16: bool> Tile for Dense<'_, BYTES, BF16> {
    const TOKENS: usize = 6;

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        strips: [&[u8]; R],
        token: usize,
    ) -> [Sums<S, T>; R] {
        let columns = self.columns;
        let (mut x, mut weights) = ([&[][..]; T], [&[][..]; R]);
        for t in 0..T {
            x[t] = &self.x[(token + t) * columns..][..columns];
        }
        for r in 0..R {
            weights[r] = &strips[r].as_chunks::<BYTES>().0.as_chunks::<STRIP>().0[..columns];
        }
        let mut sums = [[s.splat(0.0); T]; R];
        for column in 0..columns {
            for r in 0..R {
                let bytes = weights[r][column].as_flattened();
                prefetch_beyond(s, bytes);
                let weights = Self::widen(s, bytes);
                for t in 0..T {
                    sums[r][t] = s.mul_add(weights, s.splat(x[t][column]), sums[r][t]);
                }
            }
        }
        sums
    }
}

impl<const BYTES: usize, const BF16: bool> Dense<'_, BYTES, BF16> {
    #[inline(always)]
    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        match (BYTES, BF16) {
            (4, _) => read(bytes),
            (_, true) => s.widen_bf16(read(bytes)),
            (_, false) => s.widen_f16(read(bytes)),
        }
    }
}

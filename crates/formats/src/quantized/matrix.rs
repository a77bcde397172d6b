//! A quantised matrix in the block type that is nearest to it. Whole codes keep their values where each block has
//! one scale; anything else is rounded to Q8_0, which is finer than it is.

use half::f16;
use rayon::prelude::*;

use super::Fields;
use super::field::{Entry, Numbers};
use crate::{DType, Error, RawTensor, Result};

const BLOCK: usize = 32;
/// Read together, since a turned matrix has them side by side.
const BAND_ROWS: usize = 16;

#[derive(Debug)]
pub(crate) struct Quantized {
    fields: Fields,
    /// That share a scale.
    rows: usize,
    /// Each column's place among the scales, where that is not by `columns`.
    groups: Option<Vec<u32>>,
    columns: usize,
    dtype: DType,
    keeps_codes: bool,
}

impl Quantized {
    /// `None` if the `fields` disagree. `rectangles` are those that may share a scale, beside any that divide evenly.
    pub(crate) fn new(fields: Fields, rectangles: &[[usize; 2]]) -> Result<Option<Self>> {
        let Fields { shape, codes, scales, zeros, .. } = &fields;
        let is_sound = |&grid: &[usize; 2]| {
            codes.covers(*shape) && scales.is_float() && zeros.as_ref().is_none_or(|zeros| zeros.covers(grid))
        };
        let Some(grid) = scales.shape().filter(is_sound) else { return Ok(None) };
        let even =
            [0, 1].map(|axis| if shape[axis] % grid[axis] == 0 { shape[axis] / grid[axis] } else { 0 });
        let tiles = |sides: &[usize; 2]| {
            (0..2).all(|axis| sides[axis] > 0 && shape[axis].div_ceil(sides[axis]) == grid[axis])
        };
        let Some([rows, columns]) = rectangles.iter().copied().chain([even]).find(tiles) else {
            return Ok(None);
        };

        let stated = fields.groups.as_ref().map(|groups| groups.first_row()).transpose()?;
        // `compressed-tensors` fills them with -1 until the columns are reordered.
        let stated = stated.filter(|groups| {
            groups.iter().enumerate().any(|(at, &group)| group >= 0.0 && group as usize != at / columns)
        });
        let is_place = |&group: &f32| (0.0..grid[1] as f32).contains(&group);
        if stated.as_ref().is_some_and(|groups| groups.len() != shape[1] || !groups.iter().all(is_place)) {
            return Ok(None);
        }
        let groups = stated.map(|groups| groups.into_iter().map(|group| group as u32).collect());
        let has_blocks = shape[1] % BLOCK == 0;
        let has_one_scale = has_blocks && groups.is_none() && columns % BLOCK == 0 && !codes.is_float();
        let (dtype, keeps_codes) = match (codes.bits(), fields.is_centred) {
            _ if !has_blocks => (DType::F32, false),
            (4, true) if has_one_scale => (DType::Q4_0, true),
            (4, false) if has_one_scale => (DType::Q4_1, true),
            (_, is_centred) => (DType::Q8_0, has_one_scale && is_centred),
        };
        Ok(Some(Self { fields, rows, groups, columns, dtype, keeps_codes }))
    }

    pub fn dtype_and_shape(&self) -> (DType, [usize; 2]) {
        (self.dtype, self.fields.shape)
    }

    pub fn codes(&self) -> &Entry {
        &self.fields.codes.entry
    }

    /// Whether it takes twice the memory that it has in its file.
    pub fn is_widened(&self) -> bool {
        self.fields.codes.bits() == 4 && self.dtype == DType::Q8_0
    }

    pub fn load(&self) -> Result<RawTensor> {
        let (Fields { shape: [rows, width], codes, scales, zeros, .. }, dtype) = (&self.fields, self.dtype);
        let (codes, scales, zeros) =
            (codes.open()?, scales.open()?, zeros.as_ref().map(|it| it.open()).transpose()?);
        let mut bytes = vec![0; rows * dtype.row_bytes(*width)];
        bytes.par_chunks_mut(BAND_ROWS * dtype.row_bytes(*width)).enumerate().try_for_each(
            |(band, out)| {
                let (first, count) = (band * BAND_ROWS, BAND_ROWS.min(rows - band * BAND_ROWS));
                let mut values = vec![0.0; count * width];
                for column in 0..*width {
                    (0..count).for_each(|row| values[row * width + column] = codes.at([first + row, column]));
                }
                let shared =
                    |row, column| self.scale_and_zero(&scales, zeros.as_ref(), [first + row, column]);
                if self.keeps_codes {
                    let mut blocks =
                        values.chunks(BLOCK).zip(out.chunks_mut(dtype.block_bytes())).enumerate();
                    return blocks.try_for_each(|(at, (codes, out))| {
                        self.write_block(codes, shared(at * BLOCK / width, at * BLOCK % width), out)
                    });
                }
                // Where columns keep their order, a run of them shares its numbers.
                let run = if self.groups.is_some() { 1 } else { self.columns };
                for (row, values) in values.chunks_mut(*width).enumerate() {
                    for (index, codes) in values.chunks_mut(run).enumerate() {
                        let [scale, zero] = shared(row, index * run);
                        codes.iter_mut().for_each(|code| *code = scale * (*code - zero));
                    }
                }
                out.copy_from_slice(
                    RawTensor::of_f32(vec![count, *width], values.into_iter()).into_type(dtype)?.bytes(),
                );
                Ok(())
            },
        )?;
        Ok(RawTensor::new(dtype, vec![*rows, *width], bytes))
    }

    fn scale_and_zero(
        &self,
        scales: &Numbers,
        zeros: Option<&Numbers>,
        [row, column]: [usize; 2],
    ) -> [f32; 2] {
        let group = self.groups.as_ref().map_or(column / self.columns, |groups| groups[column] as usize);
        [Some(scales), zeros]
            .map(|numbers| numbers.map_or(0.0, |numbers| numbers.at([row / self.rows, group])))
    }

    fn write_block(&self, codes: &[f32], [scale, zero]: [f32; 2], out: &mut [u8]) -> Result<()> {
        let damaged = |detail: &str| Err(Error::damaged(&self.codes().file.path, detail.to_string()));
        let [scale, minimum] = [scale, -scale * (zero + 8.0)].map(f16::from_f32);
        if !scale.is_finite() || !minimum.is_finite() {
            return damaged("a matrix has a scale that f16 cannot hold");
        }
        if self.fields.is_centred && zero != 0.0 {
            return damaged("its settings say that it is symmetric, and a matrix is not");
        }
        let (head, body) = out.split_at_mut(if self.dtype == DType::Q4_1 { 4 } else { 2 });
        head.copy_from_slice(&[scale.to_le_bytes(), minimum.to_le_bytes()].as_flattened()[..head.len()]);
        let nibble = |at: usize| (codes[at] + 8.0) as u8;
        for (at, byte) in body.iter_mut().enumerate() {
            let is_wide = self.dtype == DType::Q8_0;
            *byte = if is_wide {
                (codes[at] as i8).cast_unsigned()
            } else {
                nibble(at) | nibble(at + BLOCK / 2) << 4
            };
        }
        Ok(())
    }
}

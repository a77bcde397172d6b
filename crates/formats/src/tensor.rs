//! A tensor as a file stores it.

use std::fmt;

use half::f16;
use rayon::prelude::*;

use crate::blocks::{QUANTIZE_TARGETS, dequantize, quantize};
use crate::error::list;
use crate::{DType, Error, Result, TensorInfo};

/// Row-major weights in GGML's block layout. The shape is in PyTorch's order: `[rows, columns]`.
pub struct RawTensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Owned, or a mapping of this tensor alone, so that dropping it gives its pages back.
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
}

impl RawTensor {
    /// Panics unless `bytes` holds exactly `shape`, in rows of whole blocks.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Self {
        Self::over(dtype, shape, bytes)
    }

    pub(crate) fn over(
        dtype: DType,
        shape: Vec<usize>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Self {
        let tensor = Self { dtype, shape, bytes: Box::new(bytes) };
        assert!(tensor.columns().is_multiple_of(dtype.block_len()), "rows of {tensor:?} end inside a block");
        assert_eq!(tensor.bytes().len(), tensor.rows() * tensor.row_bytes(), "the size of {tensor:?}");
        tensor
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn of_f32(shape: Vec<usize>, values: impl Iterator<Item = f32>) -> Self {
        Self::new(DType::F32, shape, values.flat_map(f32::to_le_bytes).collect())
    }

    pub(crate) fn info(&self) -> TensorInfo {
        TensorInfo { dtype: self.dtype, shape: self.shape.clone() }
    }

    /// Of no particular alignment.
    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    /// The product of all dimensions but the last: a vector is one row.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn row(&self, index: usize) -> &[u8] {
        &self.bytes()[index * self.row_bytes()..][..self.row_bytes()]
    }

    fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.columns())
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        dequantize(self.dtype, self.bytes(), &mut values);
        values
    }

    /// A matrix with its rows for columns, in F32.
    pub fn transposed(&self) -> Self {
        let (values, rows, columns) = (self.to_f32(), self.rows(), self.columns());
        Self::of_f32(vec![columns, rows], (0..values.len()).map(|at| values[at % rows * columns + at / rows]))
    }

    /// A convolution's `[outputs, inputs, taps]` as `[outputs, taps × inputs]`, in F32.
    pub fn taps_first(&self) -> Self {
        let (values, inputs, taps) = (self.to_f32(), self.shape[1], self.shape[2]);
        let rows = values.chunks(inputs * taps);
        let turned = rows.flat_map(|row| (0..row.len()).map(move |at| row[at % inputs * taps + at / inputs]));
        Self::of_f32(vec![self.shape[0], taps * inputs], turned)
    }

    /// As [`convert`](Self::convert), with no copy of a tensor that has the type already.
    pub fn into_type(self, to: DType) -> Result<Self> {
        if to == self.dtype { Ok(self) } else { self.convert(to) }
    }

    /// The same weights in another type. No more than a row for each thread is ever held as f32.
    pub fn convert(&self, to: DType) -> Result<Self> {
        let refuse = |reason| Error::Conversion { from: self.dtype, to, reason };
        let columns = self.columns();
        if !columns.is_multiple_of(to.block_len()) {
            return Err(refuse(format!("rows of {columns} do not divide into blocks of {}", to.block_len())));
        }
        if to == self.dtype || self.bytes().is_empty() {
            return Ok(Self::new(to, self.shape.clone(), self.bytes().to_vec()));
        }
        if !QUANTIZE_TARGETS.contains(&to) {
            let targets = list(QUANTIZE_TARGETS);
            return Err(refuse(format!("the types that can be written are {targets}")));
        }
        let mut bytes = vec![0; self.rows() * to.row_bytes(columns)];
        bytes.par_chunks_mut(to.row_bytes(columns)).enumerate().try_for_each_init(
            || vec![0.0; columns],
            |values, (row, out)| {
                dequantize(self.dtype, self.row(row), values);
                if let Some(value) = out_of_range(to, values) {
                    return Err(refuse(format!("row {row} holds {value:e}, which is out of {to}'s range")));
                }
                quantize(to, values, out);
                Ok(())
            },
        )?;
        Ok(Self::new(to, self.shape.clone(), bytes))
    }

    /// Weights of about unit size for testing kernels. Every bit of the codes and sub-scales is random,
    /// and so is the sign of each scale.
    pub fn random(dtype: DType, rows: usize, columns: usize, seed: u64) -> Self {
        let mut noise = Noise(seed);
        let mut bytes = vec![0; rows * dtype.row_bytes(columns)];
        for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
            if !dtype.is_quantized() {
                quantize(dtype, &[3.5 * (noise.unit() - 0.5)], block);
                continue;
            }
            block.fill_with(|| noise.bits() as u8);
            let sign = if noise.unit() < 0.5 { -1.0 } else { 1.0 };
            for &(at, typical) in typical_scales(dtype) {
                let scale = sign * typical * (0.75 + 0.5 * noise.unit());
                block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            }
        }
        Self::new(dtype, vec![rows, columns], bytes)
    }
}

impl fmt::Debug for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// A value that `dtype` would turn into another thing: the float types keep infinities and NaN, and
/// the block types, whose scale is an f16, cannot.
fn out_of_range(dtype: DType, values: &[f32]) -> Option<f32> {
    const F16_OVERFLOW: f32 = 65520.0;
    let limit = match dtype {
        DType::F16 | DType::Q5_1 => F16_OVERFLOW,
        DType::Q4_0 | DType::Q5_0 => 8.0 * F16_OVERFLOW,
        DType::Q4K | DType::Q5K | DType::Q6K => 32.0 * F16_OVERFLOW,
        DType::Q8_0 => 127.0 * F16_OVERFLOW,
        _ => return None,
    };
    let fits = |value: f32| value.abs() < limit;
    // Without an early exit the usual case is vectorised.
    if values.iter().fold(true, |all, &value| all & fits(value)) {
        return None;
    }
    values.iter().copied().find(|&value| !fits(value) && (value.is_finite() || dtype.is_quantized()))
}

/// The offset of each f16 in a block, and the value that gives centred weights of unit size.
pub(crate) fn typical_scales(dtype: DType) -> &'static [(usize, f32)] {
    match dtype {
        DType::Q4_0 => &[(0, 0.21)],
        DType::Q4_1 => &[(0, 0.2), (2, -1.5)],
        DType::Q5_0 => &[(0, 0.11)],
        DType::Q5_1 => &[(0, 0.1), (2, -1.55)],
        DType::Q8_0 => &[(0, 0.0135)],
        DType::Q2K => &[(80, 0.072), (82, 0.108)],
        DType::Q3K => &[(108, 0.023)],
        DType::Q4K => &[(0, 0.0038), (2, 0.028)],
        DType::Q5K => &[(0, 0.0018), (2, 0.028)],
        DType::Q6K => &[(208, 0.00073)],
        DType::IQ4NL => &[(0, 0.0148)],
        DType::IQ4XS => &[(0, 0.0008)],
        DType::F32 | DType::F16 | DType::BF16 => &[],
    }
}

/// SplitMix64.
pub(crate) struct Noise(pub u64);

impl Noise {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Uniform in `[0, 1)`.
    fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }
}

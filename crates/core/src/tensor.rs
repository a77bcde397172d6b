//! A tensor as a file stores it.

use std::fmt;

use rayon::prelude::*;

use crate::blocks::{QUANTIZE_TARGETS, dequantize, quantize};
use crate::{DType, Error, Result};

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

    pub fn over(dtype: DType, shape: Vec<usize>, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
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

    pub fn of_f32(shape: Vec<usize>, values: impl Iterator<Item = f32>) -> Self {
        Self::new(DType::F32, shape, values.flat_map(f32::to_le_bytes).collect())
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

    /// The size of its largest finite value.
    pub fn largest(&self) -> f32 {
        let of_row = |values: &mut Vec<f32>, row| {
            dequantize(self.dtype, self.row(row), values);
            // As bits, which is vectorised.
            let sizes = values.iter().map(|value| value.abs().to_bits());
            sizes.fold(0, |most, size| most.max(if size < f32::INFINITY.to_bits() { size } else { 0 }))
        };
        let rows = (0..self.rows()).into_par_iter().map_init(|| vec![0.0; self.columns()], of_row);
        f32::from_bits(rows.max().unwrap_or(0))
    }

    /// Its values over `divisor`, in F32.
    pub fn divided(&self, divisor: f32) -> Self {
        Self::of_f32(self.shape.clone(), self.to_f32().into_iter().map(|value| value / divisor))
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
            let targets = QUANTIZE_TARGETS.map(|dtype| dtype.to_string()).join(", ");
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

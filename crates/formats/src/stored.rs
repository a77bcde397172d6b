//! Tensors that are still in their files.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::file::ModelFile;
use crate::quantized::{Entry, Quantized};
use crate::{DType, Error, RawTensor, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub dtype: DType,
    /// In PyTorch's order: `[rows, columns]`.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    pub(crate) fn of(tensor: &RawTensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().into() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub info: TensorInfo,
    /// The size of a head, where the file keeps the two halves of each head's rows interleaved.
    pub interleaved_head: Option<usize>,
    /// From each F32 in the file to its weight.
    pub undo: Option<fn(f32) -> f32>,
    /// Where several tensors make it up.
    quantized: Option<Arc<Quantized>>,
    file: Arc<ModelFile>,
    start: usize,
    len: usize,
}

pub(crate) type Tensors = BTreeMap<String, Stored>;

/// Records a tensor whose bytes begin at `start`, once it is known to lie inside `file`, and gives
/// their number.
pub(crate) fn add(
    tensors: &mut Tensors,
    file: &Arc<ModelFile>,
    name: String,
    info: TensorInfo,
    start: usize,
) -> Result<usize> {
    let TensorInfo { dtype, shape } = &info;
    let damaged = |detail: &str| Error::damaged(&file.path, format!("{name}, {dtype} {shape:?}, {detail}"));
    if !shape.last().unwrap_or(&1).is_multiple_of(dtype.block_len()) {
        return Err(damaged("has rows that end inside a block"));
    }
    // A zero counts as one here, so that it cannot hide an overflow among the other dimensions.
    let fits = shape.iter().try_fold(size_of::<f32>(), |bytes, &size| bytes.checked_mul(size.max(1)));
    let len = fits.map(|_| dtype.row_bytes(shape.iter().product()));
    let Some((len, end)) = len.and_then(|len| Some((len, start.checked_add(len)?))) else {
        return Err(damaged("claims an impossible size or place"));
    };
    if end > file.len {
        let detail = format!("it has {} bytes, and {name} ends at byte {end}", file.len);
        return Err(Error::truncated(&file.path, detail));
    }
    if tensors.contains_key(&name) {
        return Err(damaged("is stored twice"));
    }
    tensors.insert(
        name,
        Stored { info, interleaved_head: None, undo: None, quantized: None, file: file.clone(), start, len },
    );
    Ok(len)
}

impl Stored {
    pub fn quantized(matrix: Arc<Quantized>) -> Self {
        let (Entry { file, start, len, .. }, (dtype, shape)) =
            (matrix.codes().clone(), matrix.dtype_and_shape());
        let info = TensorInfo { dtype, shape: shape.into() };
        Self { info, interleaved_head: None, undo: None, quantized: Some(matrix), file, start, len }
    }

    /// Run number `index` of `rows` rows, which must lie within this tensor.
    pub fn matrix(&self, index: usize, rows: usize) -> Self {
        let (dtype, columns) = (self.info.dtype, self.info.shape.last().copied().unwrap_or(1));
        let (info, len) = (TensorInfo { dtype, shape: vec![rows, columns] }, rows * dtype.row_bytes(columns));
        Self { info, start: self.start + index * len, len, ..self.clone() }
    }

    pub fn is_local(&self) -> bool {
        self.file.is_local()
    }

    pub fn load(&self) -> Result<RawTensor> {
        if let Some(matrix) = &self.quantized {
            return matrix.load();
        }
        let TensorInfo { dtype, shape } = self.info.clone();
        let bytes = self.file.map(self.start, self.len)?;
        Ok(match (self.interleaved_head, self.undo) {
            (Some(head), _) => {
                let bytes = separate_halves(&bytes, self.len / shape[0], head);
                RawTensor::new(dtype, shape, bytes)
            }
            (None, Some(undo)) => RawTensor::of_f32(
                shape,
                bytes.as_chunks().0.iter().map(|stored| undo(f32::from_le_bytes(*stored))),
            ),
            (None, None) => RawTensor::over(dtype, shape, bytes),
        })
    }
}

/// Within each head: the even rows, then the odd ones.
fn separate_halves(bytes: &[u8], row_bytes: usize, head_rows: usize) -> Vec<u8> {
    let mut separated = Vec::with_capacity(bytes.len());
    for head in bytes.chunks_exact(head_rows * row_bytes) {
        let rows = head.chunks_exact(row_bytes);
        for row in rows.clone().step_by(2).chain(rows.skip(1).step_by(2)) {
            separated.extend_from_slice(row);
        }
    }
    separated
}

//! Weights in the form that their device's kernels want.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use portfire_formats::{DType, RawTensor};

use crate::Placement;
use crate::placement::Runs;

/// Cheap to clone, as tied embeddings do.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "there are a few for each layer")]
pub enum Matrix {
    /// Counted for the memory plan, and not loaded.
    Measured,
    Plain(Tensor<2>),
    Cpu(Arc<portfire_cpu::Matrix>),
    #[cfg(feature = "gpu")]
    Gpu(Arc<portfire_kernels::Matrix>),
    /// With a factor for each of its rows, as `[1, rows]`.
    Scaled(Box<Matrix>, Tensor<2>),
}

impl Matrix {
    /// Stacks the rows of `tensors`.
    pub fn new(placement: &Placement, tensors: &[RawTensor]) -> Self {
        match &placement.runs {
            Runs::Plain => Self::Plain(super::plain::stack(tensors, &placement.device)),
            Runs::Cpu => Self::Cpu(portfire_cpu::Matrix::new(tensors).into()),
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) => {
                Self::Gpu(placement.resident(|| portfire_kernels::Matrix::new(gpu, tensors)).into())
            }
        }
    }

    pub(crate) fn times(self, factors: Vec<f32>, placement: &Placement) -> Self {
        if factors.iter().all(|&factor| factor == 1.0) {
            return self;
        }
        let shape = [1, factors.len()];
        Self::Scaled(self.into(), Tensor::from_data(TensorData::new(factors, shape), &placement.device))
    }

    /// Whether a gate is quicker at the end of this matrix's product than at the start of the next.
    pub fn can_gate(&self) -> bool {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu(matrix) => matrix.can_gate(),
            _ => false,
        }
    }

    pub fn bytes(placement: &Placement, dtype: DType, rows: usize, columns: usize) -> usize {
        match placement.runs {
            Runs::Plain => rows * columns * size_of::<f32>(),
            Runs::Cpu => portfire_cpu::Matrix::bytes(dtype, rows, columns),
            #[cfg(feature = "gpu")]
            Runs::Gpu(_) => portfire_kernels::Matrix::bytes(dtype, rows, columns),
        }
    }
}

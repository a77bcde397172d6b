//! A product in which each head has a matrix of its own.

use burn::tensor::Tensor;
use portfire_formats::RawTensor;

use super::{Before, Matrix, matmul};
use crate::Placement;

pub enum HeadMatrices {
    /// None while the model is measured.
    Each(Vec<Matrix>),
    #[cfg(feature = "gpu")]
    Gpu(Box<portfire_kernels::HeadMatrices>),
}

impl HeadMatrices {
    /// `stack` is `[heads, rows, columns]`.
    pub fn new(placement: &Placement, stack: &RawTensor) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = placement.gpu() {
            return Self::Gpu(placement.resident(|| portfire_kernels::HeadMatrices::new(gpu, stack)).into());
        }
        let own = |bytes: &[u8]| RawTensor::new(stack.dtype(), stack.shape()[1..].into(), bytes.into());
        let heads = stack.bytes().chunks(stack.bytes().len() / stack.shape()[0]);
        Self::Each(heads.map(|bytes| Matrix::new(placement, &[own(bytes)])).collect())
    }

    /// A row has each head's values in turn, in `x` and in the result. In `x` they follow `skip` others.
    pub fn matmul(&self, x: Tensor<2>, skip: usize) -> Tensor<2> {
        match self {
            Self::Each(matrices) => {
                let columns = x.dims()[1] / matrices.len();
                let of_head = |(head, matrix)| {
                    matmul(
                        x.clone().narrow(1, head * columns + skip, columns - skip),
                        Before::Nothing,
                        matrix,
                        None,
                        None,
                    )
                };
                Tensor::cat((0usize..).zip(matrices).map(of_head).collect(), 1)
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(matrices) => {
                let [tokens, _] = x.dims();
                let values = matrices.matmul(&crate::buffer_of(x.clone()), tokens, skip);
                super::gpu::tensor_beside(&x, [tokens, matrices.rows()], values)
            }
        }
    }
}

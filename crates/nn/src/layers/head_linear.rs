//! A linear layer for each head.

use burn::tensor::Tensor;

use crate::device_map::LayerDevice;
use crate::ops::HeadMatrices;
use crate::{Result, Weights};

/// Each head's part of a row, times that head's own matrix.
pub struct HeadLinear {
    matrices: HeadMatrices,
    factor: f32,
    heads: usize,
    inputs: usize,
    layer_device: LayerDevice,
}

impl HeadLinear {
    /// Takes `weight`, of shape `[heads, outputs, inputs]`.
    pub fn load(weights: &Weights, heads: usize, inputs: usize, outputs: usize) -> Result<Self> {
        let (matrices, factor) = weights.head_matrices([heads, outputs, inputs])?;
        Ok(Self { matrices, factor, heads, inputs, layer_device: weights.layer_device() })
    }

    /// From `[tokens, heads × inputs]` to `[tokens, heads × outputs]`.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.skipping(x, 0)
    }

    /// The same, where each head's inputs follow `skip` other values.
    pub(super) fn skipping(&self, x: Tensor<2>, skip: usize) -> Tensor<2> {
        assert_eq!(
            x.dims()[1],
            self.heads * (skip + self.inputs),
            "the heads' matrices were given rows of another width"
        );
        let product = self.layer_device.visit(x, |x| self.matrices.matmul(x, skip));
        if self.factor == 1.0 { product } else { product * self.factor }
    }
}

//! Root-mean-square normalisation.

use burn::tensor::Tensor;

use crate::ops::{self, Before};
use crate::{Error, Kernels, Result, Weights};

pub struct RmsNorm {
    weight: Tensor<1>,
    epsilon: f32,
    kernels: Kernels,
}

impl RmsNorm {
    pub fn load(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(Error::Setting(format!("a norm's epsilon cannot be {epsilon}")));
        }
        Ok(Self {
            weight: weights.tensor("weight", [width])?,
            epsilon,
            kernels: weights.placement().kernels(),
        })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        assert_eq!(x.dims()[1], self.weight.dims()[0], "the input's width differs from the norm's");
        ops::transform(x, self.before(), self.kernels == Kernels::Plain)
    }

    /// This norm, for a product to apply as it reads its input.
    pub(crate) fn before(&self) -> Before<'_> {
        Before::RmsNorm(&self.weight, self.epsilon)
    }
}

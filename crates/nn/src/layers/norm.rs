//! Normalising each token's row.

use burn::tensor::Tensor;

use crate::device_map::LayerDevice;
use crate::ops::{self, Before};
use crate::{Error, Kernels, Result, Weights, trace};

/// RMSNorm or LayerNorm.
pub struct Norm {
    module: String,
    pub(super) weight: Tensor<1>,
    /// Makes it a layer norm.
    pub(super) bias: Option<Tensor<1>>,
    pub(super) epsilon: f32,
    kernels: Kernels,
    pub(super) layer_device: LayerDevice,
}

impl Norm {
    /// `x / rms(x) * weight`.
    pub fn rms(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        Self::rms_of(weights, weights.values("weight", &[width])?, epsilon)
    }

    /// `x / rms(x) * values`, for the layer that `weights` belongs to.
    pub fn rms_of(weights: &Weights, values: Vec<f32>, epsilon: f32) -> Result<Self> {
        let width = values.len();
        Self::new(weights, weights.place(values, [width]), None, epsilon)
    }

    /// `x / rms(x) * (1 + weight)`, as in Gemma.
    pub fn rms_plus_one(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        let values = weights.values("weight", &[width])?.iter().map(|weight| 1.0 + weight).collect();
        Self::rms_of(weights, values, epsilon)
    }

    /// `(x - mean(x)) / deviation(x) * weight`, plus `bias` if the checkpoint has one.
    pub fn layer(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        let weight = weights.place(weights.values("weight", &[width])?, [width]);
        let bias =
            if weights.contains("bias") { weights.values("bias", &[width])? } else { vec![0.0; width] };
        Self::new(weights, weight, Some(weights.place(bias, [width])), epsilon)
    }

    fn new(weights: &Weights, weight: Tensor<1>, bias: Option<Tensor<1>>, epsilon: f32) -> Result<Self> {
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(Error::new(format!("a norm's epsilon cannot be {epsilon}")));
        }
        Ok(Self {
            module: weights.module(),
            weight,
            bias,
            epsilon,
            kernels: weights.kernels(),
            layer_device: weights.layer_device(),
        })
    }

    /// Normalises each row.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.layer_device.visit(x, |x| {
            self.trace(&x);
            self.apply(x, None)
        })
    }

    /// `self.forward(x) + residual`, in less time.
    pub fn forward_plus(&self, x: Tensor<2>, residual: Tensor<2>) -> Tensor<2> {
        assert_eq!(x.dims(), residual.dims(), "`{}` is added to rows of another shape", self.module);
        let x = self.layer_device.receive(x);
        self.trace(&x);
        self.layer_device.carry(residual, |residual| self.apply(x, Some(residual)))
    }

    /// Applies each of some RMS norms to its own columns of `x`, one after another from the first. Any columns
    /// after those stay as they are.
    pub fn forward_each(norms: &[&Self], x: Tensor<2>) -> Tensor<2> {
        let Some(first) = norms.first() else { return x };
        let is_alike = |norm: &&Self| norm.bias.is_none() && norm.layer_device == first.layer_device;
        assert!(norms.iter().all(is_alike), "`forward_each` takes RMS norms of one layer");
        first.layer_device.visit(x, |x| {
            let mut column = 0;
            for norm in norms {
                let [width] = norm.weight.dims();
                assert!(column + width <= x.dims()[1], "`{}` lies past the end of its rows", norm.module);
                trace::note(&norm.module, || norm.apply(x.clone().narrow(1, column, width), None));
                column += width;
            }
            let runs: Vec<_> = norms.iter().map(|norm| (&norm.weight, norm.epsilon)).collect();
            ops::norm_runs(x, &runs, first.kernels)
        })
    }

    fn apply(&self, x: Tensor<2>, residual: Option<Tensor<2>>) -> Tensor<2> {
        ops::transform(x, self.before(), residual, self.kernels)
    }

    /// Checks the input, and notes the output if a trace is being recorded.
    pub(super) fn trace(&self, x: &Tensor<2>) {
        assert_eq!(x.dims()[1], self.weight.dims()[0], "`{}` was given rows of another width", self.module);
        trace::note(&self.module, || self.apply(x.clone(), None));
    }

    /// This norm, for a product to apply as it reads its input.
    pub(super) fn before(&self) -> Before<'_> {
        match &self.bias {
            Some(bias) => Before::LayerNorm(&self.weight, bias, self.epsilon),
            None => Before::RmsNorm(&self.weight, self.epsilon),
        }
    }
}

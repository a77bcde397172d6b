//! A mixture of experts.

use burn::tensor::Tensor;

use crate::ops::{self, Before, ExpertWeights, Mixture};
use crate::{ExpertsShape, Linear, Norm, Result, Step, Weights};

/// Gated MLPs, of which a router chooses a few for each token. If they outgrow their card, the engine keeps them
/// in host memory, and the busy ones on the card.
pub struct Experts {
    router: Linear,
    weights: ExpertWeights,
    shape: ExpertsShape,
}

impl Experts {
    /// Takes the router `gate`, and for each expert `experts.N.gate_proj`, `up_proj` and `down_proj`.
    pub fn load(weights: &Weights, width: usize, shape: ExpertsShape) -> Result<Self> {
        shape.check()?;
        let router = Linear::load_unquantized(&weights.at("gate"), width, shape.count)?;
        let (weights, factor) = weights.at("experts").experts(width, &shape)?;
        Ok(Self { router, weights, shape: ExpertsShape { scale: shape.scale * factor, ..shape } })
    }

    /// `experts(norm(x))`. The norm may be `None`.
    pub fn forward<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.router.layer_device.visit(x, |x| self.mix(x, norm.into(), None, step))
    }

    /// `x + experts(norm(x))`, in no more time.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.router.layer_device.carry(x, |x| self.mix(x.clone(), norm.into(), Some(x), step))
    }

    fn mix(&self, x: Tensor<2>, norm: Option<&Norm>, residual: Option<Tensor<2>>, step: &Step) -> Tensor<2> {
        if let Some(norm) = norm.filter(|norm| norm.layer_device != self.router.layer_device) {
            return self.mix(norm.forward(x), None, residual, step);
        }
        let logits = self.router.after(x.clone(), norm);
        let mixture = Mixture { weights: &self.weights, shape: &self.shape, is_decode: step.is_decode };
        ops::mix(x, norm.map_or(Before::Nothing, Norm::before), logits, &mixture, residual)
    }
}

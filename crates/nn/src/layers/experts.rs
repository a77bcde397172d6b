//! A mixture of experts.

use burn::tensor::Tensor;

use crate::ops::{self, Before, ExpertWeights, Mixture};
use crate::{ExpertsShape, Linear, Norm, Result, Step, Weights};

/// Gated MLPs, of which a router chooses a few for each token. If they outgrow their card, the engine keeps them
/// in host memory, and the busy ones on the card.
pub struct Experts {
    router: Linear,
    router_norm: Option<Norm>,
    factors: Option<Tensor<1>>,
    weights: ExpertWeights,
    shape: ExpertsShape,
}

impl Experts {
    /// Takes the router `gate`, and for each expert `experts.N.gate_proj`, `up_proj` and `down_proj`.
    pub fn load(weights: &Weights, width: usize, shape: ExpertsShape) -> Result<Self> {
        shape.check()?;
        Self::new(
            Linear::load_unquantized(&weights.at("gate"), width, shape.count)?,
            &weights.at("experts"),
            shape,
        )
    }

    /// Takes `N.gate_proj`, `up_proj` and `down_proj` for each of the router's outputs.
    pub fn new(router: Linear, weights: &Weights, shape: ExpertsShape) -> Result<Self> {
        shape.check()?;
        router.expect([router.inputs, shape.count])?;
        let (weights, factor) = weights.experts(router.inputs, &shape)?;
        let shape = ExpertsShape { scale: shape.scale * factor, ..shape };
        Ok(Self { router, router_norm: None, factors: None, weights, shape })
    }

    /// The router reads its input through `norm`, in place of the experts' own.
    pub fn with_router_norm(self, norm: Norm) -> Self {
        Self { router_norm: Some(norm), ..self }
    }

    /// Multiplies each expert's output by its value in the tensor `name`.
    pub fn with_factors(self, weights: &Weights, name: &str) -> Result<Self> {
        let (mut weights, shape) = (weights.clone(), [self.shape.count]);
        weights.block = self.router.block;
        Ok(Self { factors: Some(weights.place(weights.values(name, &shape)?, shape)), ..self })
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
        let logits = self.router.after(x.clone(), self.router_norm.as_ref().or(norm));
        let (x, norm) = match norm {
            Some(norm) if norm.layer_device != self.router.layer_device => (norm.forward(x), None),
            _ => (x, norm),
        };
        let (weights, shape, factors) = (&self.weights, &self.shape, self.factors.as_ref());
        let mixture = Mixture { weights, shape, factors, is_decode: step.is_decode };
        ops::mix(x, norm.map_or(Before::Nothing, Norm::before), logits, &mixture, residual)
    }
}

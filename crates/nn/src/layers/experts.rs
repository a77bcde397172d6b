//! A mixture of experts.

use burn::tensor::Tensor;
use portfire_ranks::Side;

use crate::ops::{self, Before, ExpertBiases, ExpertWeights, Mixture, PerExpert};
use crate::{Error, ExpertsShape, Linear, Norm, Result, Step, Weights};

/// Gated MLPs, of which a router chooses a few for each token. If they outgrow their card, the engine keeps them
/// in host memory, and the busy ones on the card.
pub struct Experts {
    router: Linear,
    router_norm: Option<Norm>,
    each: PerExpert,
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

    /// Takes `N.gate_proj`, `up_proj` and `down_proj` for each of the router's outputs. Biases are taken if there are
    /// any, as `gate_proj.bias` and so on, with a row for each expert.
    pub fn new(router: Linear, weights: &Weights, shape: ExpertsShape) -> Result<Self> {
        shape.check()?;
        router.expect([router.inputs, shape.count])?;
        router.tag.group([shape.count, 1, 1, 0], Side::Choices, Vec::new());
        let (matrices, divisors) = weights.experts(router.inputs, &shape, router.tag.units())?;
        let biases =
            weights.contains("gate_proj.bias").then(|| biases(weights, router.inputs, &shape, divisors));
        let each = PerExpert { biases: biases.transpose()?, ..PerExpert::default() };
        let shape = ExpertsShape { scale: shape.scale * divisors[0] * divisors[1], ..shape };
        Ok(Self { router, router_norm: None, each, weights: matrices, shape })
    }

    /// The router reads its input through `norm`, in place of the experts' own.
    pub fn with_router_norm(self, norm: Norm) -> Self {
        Self { router_norm: Some(norm), ..self }
    }

    /// Multiplies each expert's output by its value in the tensor `name`.
    pub fn with_factors(mut self, weights: &Weights, name: &str) -> Result<Self> {
        self.each.factors = Some(self.value_of_each(weights, name)?);
        Ok(self)
    }

    /// Adds each expert's value in the tensor `name` to its sigmoid. That counts for the choice, and not for its weight.
    pub fn with_preferences(mut self, weights: &Weights, name: &str) -> Result<Self> {
        if !self.shape.is_sigmoid {
            return Err(Error::new("only experts that are scored by a sigmoid can have preferences"));
        }
        self.each.preferences = Some(self.value_of_each(weights, name)?);
        Ok(self)
    }

    fn value_of_each(&self, weights: &Weights, name: &str) -> Result<Tensor<1>> {
        let (mut weights, shape) = (weights.clone(), [self.shape.count]);
        weights.block = self.router.block;
        Ok(weights.place(weights.values(name, &shape)?, shape))
    }

    /// `experts(norm(x))`. The norm may be `None`.
    pub fn forward<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.router.layer_device.visit(x, |x| self.weights.collect(self.mix(x, norm.into(), None, step)))
    }

    /// `x + experts(norm(x))`, in no more time.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.residual_with(x, norm, step, |sum| sum)
    }

    /// The same, plus whatever `add` adds to the tensor that it is given, such as a shared expert. That tensor may still
    /// lack the experts that are in host memory, since the card runs `add` while the CPU computes those.
    pub fn residual_with<'a>(
        &self,
        x: Tensor<2>,
        norm: impl Into<Option<&'a Norm>>,
        step: &Step,
        add: impl FnOnce(Tensor<2>) -> Tensor<2>,
    ) -> Tensor<2> {
        let place = &self.router.layer_device;
        place.carry(x, |x| {
            self.weights.collect(place.receive(add(self.mix(x.clone(), norm.into(), Some(x), step))))
        })
    }

    fn mix(&self, x: Tensor<2>, norm: Option<&Norm>, residual: Option<Tensor<2>>, step: &Step) -> Tensor<2> {
        let logits = self.router.after(x.clone(), self.router_norm.as_ref().or(norm));
        let (x, norm) = match norm {
            Some(norm) if norm.layer_device != self.router.layer_device => (norm.forward(x), None),
            _ => (x, norm),
        };
        let Self { weights, shape, each, .. } = self;
        let mixture = Mixture { weights, shape, each, is_decode: step.is_decode };
        let before = norm.map_or(Before::Nothing, Norm::before);
        self.router.tag.summed(residual, |residual| ops::mix(x, before, logits, &mixture, residual))
    }
}

/// Divided as the up and down projections have been.
fn biases(
    weights: &Weights,
    width: usize,
    shape: &ExpertsShape,
    [up, down]: [f32; 2],
) -> Result<ExpertBiases> {
    let read = |name, width, divisor: f32| {
        Ok(Vec::from_iter(weights.values(name, &[shape.count, width])?.iter().map(|bias| bias / divisor)))
    };
    let (gates, ups) = (read("gate_proj.bias", shape.inner, 1.0)?, read("up_proj.bias", shape.inner, up)?);
    let joined =
        gates.chunks(shape.inner).zip(ups.chunks(shape.inner)).flat_map(|(gate, up)| [gate, up].concat());
    let on_host = [joined.collect(), read("down_proj.bias", width, up * down)?];
    Ok(ExpertBiases {
        on_device: on_host.each_ref().map(|all| weights.place(all.clone(), [all.len()])),
        on_host,
    })
}

//! The feed-forward block.

use burn::tensor::Tensor;

use crate::ops::Before;
use crate::{Activation, Linear, Norm, Result, Weights};

/// Two products, with an activation or a gate between them.
pub struct Mlp {
    up: Linear,
    between: Before<'static>,
    down: Linear,
}

impl Mlp {
    /// `down(activation(up(x)))`.
    pub fn new(up: Linear, activation: Activation, down: Linear) -> Result<Self> {
        up.expect([up.inputs, down.inputs])?;
        Ok(Self { up, between: Before::Activate(activation), down })
    }

    /// `down(activation(gate(x)) * up(x))`, where the outputs of `gate_and_up` are the gate's and then the rest.
    pub fn gated(gate_and_up: Linear, activation: Activation, down: Linear) -> Result<Self> {
        gate_and_up.expect([gate_and_up.inputs, 2 * down.inputs])?;
        Ok(Self { up: gate_and_up, between: Before::Gate { activation, is_large: false }, down })
    }

    /// A gated block from `gate_proj`, `up_proj` and `down_proj`.
    pub fn load(weights: &Weights, width: usize, inner: usize, activation: Activation) -> Result<Self> {
        let gate_and_up = Linear::stack(weights, width, &[("gate_proj", inner), ("up_proj", inner)])?;
        Self::gated(gate_and_up, activation, Linear::load(&weights.at("down_proj"), inner, width)?)
    }

    /// Lets a gate's products pass f16's 65,504, as Gemma's do, for one more small kernel in prefill.
    pub fn with_large_activations(mut self) -> Self {
        if let Before::Gate { is_large, .. } = &mut self.between {
            *is_large = true;
        }
        self
    }

    /// `mlp(norm(x))`. The norm may be `None`.
    pub fn forward<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>) -> Tensor<2> {
        self.down.home.visit(x, |x| self.down.fused(self.up.after(x, norm.into()), self.between, None))
    }

    /// `x + mlp(norm(x))`, in no more time.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>) -> Tensor<2> {
        self.down
            .home
            .carry(x, |x| self.down.fused(self.up.after(x.clone(), norm.into()), self.between, Some(x)))
    }
}

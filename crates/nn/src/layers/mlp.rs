//! The gated feed-forward block.

use burn::tensor::Tensor;

use crate::ops::Before;
use crate::{Linear, Result, RmsNorm, Weights};

/// `down(silu(gate(x)) * up(x))`.
pub struct GatedMlp {
    gate_and_up: Linear,
    down: Linear,
}

impl GatedMlp {
    /// Takes `gate_proj`, `up_proj` and `down_proj`.
    pub fn load(weights: &Weights, width: usize, inner: usize) -> Result<Self> {
        let gate_and_up = Linear::stack(weights, width, &[("gate_proj.", inner), ("up_proj.", inner)])?;
        weights.note_width(2 * width + 3 * inner);
        Ok(Self { gate_and_up, down: Linear::load(&weights.at("down_proj"), inner, width)? })
    }

    /// `x + mlp(norm(x))`.
    pub fn residual(&self, x: Tensor<2>, norm: &RmsNorm) -> Tensor<2> {
        self.down.fused(self.gate_and_up.forward_normed(x.clone(), norm), Before::SiluGate, Some(x))
    }
}

//! Self-attention with its four projections.

use burn::tensor::Tensor;

use crate::ops::{self, Before};
use crate::{AttentionShape, Linear, Result, RmsNorm, Step, Weights};

/// Causal grouped-query attention with rotary positions, over a layer of the step's cache.
pub struct Attention {
    joined: Linear,
    output: Linear,
    cache_layer: usize,
}

impl Attention {
    /// Takes `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    pub fn load(weights: &Weights, width: usize, shape: AttentionShape) -> Result<Self> {
        shape.check()?;
        let [queries, keys] =
            [shape.query_heads, shape.key_value_heads].map(|heads| heads.saturating_mul(shape.head_dim));
        let joined =
            Linear::stack(weights, width, &[("q_proj.", queries), ("k_proj.", keys), ("v_proj.", keys)])?;
        let output = Linear::load(&weights.at("o_proj"), queries, width)?;
        weights.note_width(2 * width + 3 * queries + 2 * keys);
        Ok(Self { joined, output, cache_layer: weights.cache_layer(shape) })
    }

    /// `x + attention(norm(x))`.
    pub fn residual(&self, x: Tensor<2>, norm: &RmsNorm, step: &Step) -> Tensor<2> {
        let joined = self.joined.forward_normed(x.clone(), norm);
        let attended = ops::attend(joined, self.cache_layer, step);
        self.output.fused(attended, Before::Nothing, Some(x))
    }
}

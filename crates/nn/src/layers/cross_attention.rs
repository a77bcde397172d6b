//! A decoder's attention to an encoder's output.

use burn::tensor::Tensor;

use crate::ops::{self, Before};
use crate::{AttentionShape, Linear, Norm, Result, Step, Weights};

/// Its keys and values are computed once for each source, by [`remember`](Self::remember).
pub struct CrossAttention {
    query: Linear,
    keys_and_values: Linear,
    output: Linear,
    shape: AttentionShape,
    cache_layer: usize,
}

impl CrossAttention {
    /// Takes `q_proj`, `k_proj`, `v_proj` and `out_proj`, for sources of `length` rows.
    pub fn load(weights: &Weights, width: usize, heads: usize, length: usize) -> Result<Self> {
        let shape = AttentionShape {
            is_causal: false,
            source: Some(length),
            ..AttentionShape::new(heads, heads, width / heads)
        };
        shape.check()?;
        let inner = shape.widths().0;
        Ok(Self {
            query: Linear::load(&weights.at("q_proj"), width, inner)?,
            keys_and_values: Linear::stack(weights, width, &[("k_proj", inner), ("v_proj", inner)])?,
            output: Linear::load(&weights.at("out_proj"), inner, width)?,
            cache_layer: weights.cache_layer(shape.clone())?,
            shape,
        })
    }

    /// Keeps `source` for the sequences that name the same slot as the step's one.
    pub fn remember(&self, source: Tensor<2>, step: &Step) {
        ops::remember(self.keys_and_values.forward(source), self.cache_layer, step);
    }

    /// `x + attention(norm(x))`.
    pub fn residual(&self, x: Tensor<2>, norm: &Norm, step: &Step) -> Tensor<2> {
        let mixed = ops::attend(self.query.forward_normed(x.clone(), norm), None, self.cache_layer, step);
        self.output.fused(mixed, Before::Nothing, Some(x))
    }

    /// The scores of some heads, each `[tokens, length]`, which the fused attention never stores.
    pub fn scores(&self, x: Tensor<2>, norm: &Norm, source: Tensor<2>, heads: &[usize]) -> Vec<Tensor<2>> {
        if heads.is_empty() {
            return Vec::new();
        }
        let (queries, keys) = (self.query.forward_normed(x, norm), self.keys_and_values.forward(source));
        let of_head =
            |all: &Tensor<2>, head| all.clone().narrow(1, head * self.shape.head_dim, self.shape.head_dim);
        heads
            .iter()
            .map(|&head| of_head(&queries, head).matmul(of_head(&keys, head).transpose()))
            .map(|scores| scores * self.shape.scale)
            .collect()
    }
}

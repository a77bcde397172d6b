//! Self-attention with its projections.

use burn::tensor::Tensor;

use crate::ops::{self, Before, HeadNorms};
use crate::{AttentionShape, Error, Linear, Norm, Result, Step, Weights};

/// Grouped-query attention over its own layer of the step's cache. Call it once in each `forward`, on a row
/// for every token.
pub struct Attention {
    joined: Linear,
    head_norms: Option<HeadNorms>,
    output: Linear,
    head_dim: usize,
    cache_layer: usize,
}

impl Attention {
    /// The outputs of `joined` are the queries, then the keys, then the values.
    pub fn new(weights: &Weights, joined: Linear, output: Linear, shape: AttentionShape) -> Result<Self> {
        shape.check()?;
        let (queries, keys) = shape.widths();
        output.expect([queries, output.outputs()])?;
        joined.expect([joined.inputs, queries + 2 * keys])?;
        let head_dim = shape.head_dim;
        let shape = AttentionShape { block: joined.block.filter(|_| shape.is_causal), ..shape };
        Ok(Self { joined, head_norms: None, output, head_dim, cache_layer: weights.cache_layer(shape)? })
    }

    /// Takes `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    pub fn load(weights: &Weights, width: usize, shape: AttentionShape) -> Result<Self> {
        shape.check()?;
        let (queries, keys) = shape.widths();
        let joined =
            Linear::stack(weights, width, &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
        Self::new(weights, joined, Linear::load(&weights.at("o_proj"), queries, width)?, shape)
    }

    /// Normalises each head's query and key ahead of the rotation.
    pub fn with_head_norms(self, query: Norm, key: Norm) -> Result<Self> {
        let fits = |norm: &Norm| norm.bias.is_none() && norm.weight.dims() == [self.head_dim];
        if !fits(&query) || !fits(&key) || query.epsilon != key.epsilon {
            let width = self.head_dim;
            return Err(Error::new(format!(
                "the norms of heads must be RMS norms of {width} values, with one epsilon"
            )));
        }
        if query.home != self.joined.home || key.home != self.joined.home {
            return Err(Error::new(
                "the norms of heads belong to a layer on another device, so this model cannot be split",
            ));
        }
        Ok(Self {
            head_norms: Some(HeadNorms { query: query.weight, key: key.weight, epsilon: key.epsilon }),
            ..self
        })
    }

    /// `attention(norm(x))`. The norm may be `None`.
    pub fn forward<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.joined.home.visit(x, |x| self.output.forward(self.attend(x, norm.into(), step)))
    }

    /// `x + attention(norm(x))`, in no more time.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.joined.home.carry(x, |x| {
            self.output.fused(self.attend(x.clone(), norm.into(), step), Before::Nothing, Some(x))
        })
    }

    fn attend(&self, x: Tensor<2>, norm: Option<&Norm>, step: &Step) -> Tensor<2> {
        assert_eq!(x.dims()[0], step.batch.rows(), "attention needs a row for each token of the step");
        ops::attend(self.joined.after(x, norm), self.head_norms.as_ref(), self.cache_layer, step)
    }
}

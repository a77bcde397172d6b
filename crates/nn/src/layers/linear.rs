//! Matrices of weights, dense or in blocks: as a product, and as a table of embeddings.

use burn::tensor::{Int, Tensor};

use crate::ops::{self, Before, Matrix};
use crate::{Result, RmsNorm, Weights};

/// `x × weightᵀ + bias`.
pub struct Linear {
    matrix: Matrix,
    bias: Option<Tensor<1>>,
}

impl Linear {
    /// Takes `weight`, and `bias` if the checkpoint has one.
    pub fn load(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        Self::stack(weights, inputs, &[("", outputs)])
    }

    /// Several layers that read one input, as one product whose outputs lie side by side. Each part is
    /// the start of its tensors' names, and its number of outputs.
    pub(crate) fn stack(weights: &Weights, inputs: usize, parts: &[(&str, usize)]) -> Result<Self> {
        let named = |suffix| {
            parts.iter().map(|&(name, outputs)| (format!("{name}{suffix}"), outputs)).collect::<Vec<_>>()
        };
        let matrix = weights.matrix(&named("weight"), inputs)?;
        let (biases, outputs) = (named("bias"), parts.iter().map(|part| part.1).sum());
        if !biases.iter().any(|(name, _)| weights.contains(name)) {
            return Ok(Self { matrix, bias: None });
        }
        let mut bias = Vec::with_capacity(outputs);
        for (name, outputs) in biases {
            bias.extend(if weights.contains(&name) {
                weights.values(&name, &[outputs])?
            } else {
                vec![0.0; outputs]
            });
        }
        Ok(Self { matrix, bias: Some(weights.place(bias, [outputs])) })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.fused(x, Before::Nothing, None)
    }

    /// `self.forward(norm.forward(x))`, in less time.
    pub fn forward_normed(&self, x: Tensor<2>, norm: &RmsNorm) -> Tensor<2> {
        self.fused(x, norm.before(), None)
    }

    pub(crate) fn fused(&self, x: Tensor<2>, before: Before, residual: Option<Tensor<2>>) -> Tensor<2> {
        ops::product(x, before, &self.matrix, self.bias.clone(), residual)
    }
}

pub struct Embedding {
    matrix: Matrix,
}

impl Embedding {
    pub fn load(weights: &Weights, vocabulary: usize, width: usize) -> Result<Self> {
        Ok(Self { matrix: weights.table(vocabulary, width)? })
    }

    pub fn forward(&self, tokens: Tensor<1, Int>) -> Tensor<2> {
        ops::lookup(tokens, &self.matrix)
    }

    /// An output layer that shares these weights.
    pub fn tied_head(&self) -> Linear {
        Linear { matrix: self.matrix.clone(), bias: None }
    }
}

//! Linear attention by the gated delta rule.

use burn::tensor::Tensor;
use portfire_core::DeltaHeads;

use crate::ops::DeltaRule;
use crate::{CausalConv, Error, Kernels, Linear, Norm, Result, Step, Weights};

const MAX_HEADS: usize = 1024;
const MAX_KEY_DIM: usize = 128;
const MAX_VALUE_DIM: usize = 1024;

/// A gated delta net: a short convolution, a recurrence, and a gated norm of each head. Its state has one size, however
/// long the sequence. Call it once in each `forward`, on a row for every token.
pub struct DeltaNet {
    input: Linear,
    conv: CausalConv,
    rule: DeltaRule,
    output: Linear,
    kernels: Kernels,
}

impl DeltaNet {
    /// Takes `conv1d`, `A_log`, `dt_bias`, `norm` and `out_proj`. `input` loads the layer whose outputs are the queries,
    /// the keys, the values, their gates `z`, and each head's `b` and `a`.
    pub fn load(
        weights: &Weights,
        heads: DeltaHeads,
        taps: usize,
        epsilon: f32,
        input: impl FnOnce() -> Result<Linear>,
    ) -> Result<Self> {
        check(heads)?;
        let input = input()?;
        input.expect([input.inputs, heads.projected_width()])?;
        let mut parameters: Vec<_> =
            weights.values("A_log", &[heads.value_heads])?.into_iter().map(f32::exp).collect();
        parameters.extend(weights.values("dt_bias", &[heads.value_heads])?);
        parameters.extend(weights.values("norm.weight", &[heads.value_dim])?);
        let rule = DeltaRule {
            heads,
            parameters: weights.place(parameters, [2 * heads.value_heads + heads.value_dim]),
            epsilon,
            slot_layer: weights.slot_layer(heads.state_width(), false),
        };
        Ok(Self {
            conv: CausalConv::load(&weights.at("conv1d"), heads.mixed_width(), taps)?,
            output: Linear::load(&weights.at("out_proj"), heads.values_width(), input.inputs)?,
            kernels: weights.kernels(),
            input,
            rule,
        })
    }

    /// `delta_net(norm(x))`. The norm may be `None`.
    pub fn forward<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.output.layer_device.visit(x, |x| self.output.forward(self.mix(x, norm.into(), step)))
    }

    /// `x + delta_net(norm(x))`, in no more time.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        self.output
            .layer_device
            .carry(x, |x| self.output.forward_plus(self.mix(x.clone(), norm.into(), step), x))
    }

    fn mix(&self, x: Tensor<2>, norm: Option<&Norm>, step: &Step) -> Tensor<2> {
        assert_eq!(x.dims()[0], step.rows(), "a delta net needs a row for each token of the step");
        let projected = self.input.after(x, norm);
        self.rule.apply(self.conv.of_first_columns(projected.clone(), step), projected, step, self.kernels)
    }
}

fn check(heads: DeltaHeads) -> Result<()> {
    let DeltaHeads { key_heads, value_heads, key_dim, value_dim, .. } = heads;
    let fits = |dim: usize, most| (1..=most).contains(&dim) && dim.is_multiple_of(16);
    if !(1..=MAX_HEADS).contains(&value_heads) || !value_heads.is_multiple_of(key_heads) {
        Err(Error::new(format!(
            "a delta net has 1 to {MAX_HEADS} value heads, shared evenly by its key heads: not {value_heads} and {key_heads}"
        )))
    } else if !fits(key_dim, MAX_KEY_DIM) || !fits(value_dim, MAX_VALUE_DIM) {
        Err(Error::new(format!(
            "a delta net's keys and values are multiples of 16 long, up to {MAX_KEY_DIM} and {MAX_VALUE_DIM}: \
             not {key_dim} and {value_dim}"
        )))
    } else {
        Ok(())
    }
}

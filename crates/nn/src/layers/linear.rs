//! A product with a matrix of weights, dense or in blocks.

use burn::tensor::Tensor;
use portfire_formats::{Role, TRANSPOSED_SUFFIX};
use portfire_ranks::{Columns, Side};

use super::lora::Lora;
use crate::device_map::LayerDevice;
use crate::ops::{self, Before, Matrix};
use crate::shard::{self, Tag};
use crate::{Activation, Error, Kernels, Norm, Outputs, Result, Weights, trace};

/// `x × weightᵀ + bias`.
pub struct Linear {
    pub(super) matrix: Matrix,
    pub(super) bias: Option<Tensor<1>>,
    pub(super) lora: Option<Lora>,
    pub(super) inputs: usize,
    /// The name and the number of outputs of each layer that was stacked.
    pub(super) modules: Vec<(String, usize)>,
    pub(super) layer_device: LayerDevice,
    pub(super) block: Option<usize>,
    /// The sizes above are the whole layer's, though a rank may have only part of it.
    pub(super) tag: Tag,
}

impl Linear {
    /// Takes `weight`, of shape `[outputs, inputs]`, and `bias` if the checkpoint has one.
    pub fn load(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        Self::read(weights, inputs, vec![(weights.clone(), "weight".into(), outputs.into())], Role::Matrix)
    }

    /// As [`load`](Self::load), for a router or a gate: it is small, and its rounding would count for much.
    pub fn load_unquantized(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        Self::read(weights, inputs, vec![(weights.clone(), "weight".into(), outputs.into())], Role::Values)
    }

    /// As [`load`](Self::load), for a `weight` of shape `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    pub fn load_transposed(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        let turned = format!("weight{TRANSPOSED_SUFFIX}");
        let (name, role) = if weights.contains(&turned) {
            (turned, Role::Matrix)
        } else {
            ("weight".into(), Role::Transposed)
        };
        Self::read(weights, inputs, vec![(weights.clone(), name, outputs.into())], role)
    }

    /// From `values` that you work out, a row for each of the `outputs`. It takes `bias` as the others do, and is never
    /// quantised.
    pub fn of(weights: &Weights, values: Vec<f32>, outputs: usize) -> Result<Self> {
        if values.is_empty() || !values.len().is_multiple_of(outputs) {
            return Err(Error::new(format!("{} values do not make {outputs} rows", values.len())));
        }
        let inputs = values.len() / outputs;
        let matrix = weights.made_matrix([outputs, inputs], || Ok(values))?;
        Self::with_biases(matrix, inputs, &[(weights.clone(), outputs.into())], Tag::default())
    }

    /// Several layers that read one input, as one product whose outputs lie side by side. Each part is a
    /// layer's name and its number of outputs.
    pub fn stack(weights: &Weights, inputs: usize, parts: &[(&str, usize)]) -> Result<Self> {
        Self::gather(
            weights,
            inputs,
            &Vec::from_iter(parts.iter().map(|&(name, outputs)| (name, outputs.into()))),
        )
    }

    /// As [`stack`](Self::stack), where a part may be only some of a layer's outputs.
    pub fn gather(weights: &Weights, inputs: usize, parts: &[(&str, Outputs)]) -> Result<Self> {
        if parts.is_empty() {
            return Err(Error::new("a stack of linear layers needs at least one"));
        }
        if let Some((name, _)) = parts.iter().find(|(_, outputs)| outputs.count() == 0 && !outputs.is_whole())
        {
            return Err(Error::new(format!("the model takes no outputs of `{}`", weights.at(name).module())));
        }
        let part =
            |(name, outputs): &(&str, Outputs)| (weights.at(name), format!("{name}.weight"), outputs.clone());
        let parts = Vec::from_iter(parts.iter().map(part));
        Self::read(&weights.in_block_of(&parts[0].0), inputs, parts, Role::Matrix)
    }

    /// Each part is a layer, its tensor's name under `weights`, and the outputs to take.
    fn read(
        weights: &Weights,
        inputs: usize,
        parts: Vec<(Weights, String, Outputs)>,
        role: Role,
    ) -> Result<Self> {
        let (tag, mut first) = (weights.next_tag(), 0);
        let cut = |(layer, name, outputs): (_, _, Outputs)| {
            first += outputs.count();
            let own =
                outputs.cut(tag.columns(Side::Outputs).map(|own| own.within(first - outputs.count()..first)));
            ((name, own.clone()), (layer, own))
        };
        let (tensors, layers): (Vec<_>, Vec<_>) = parts.into_iter().map(cut).unzip();
        let (matrix, block) = weights.matrix(&tensors, (inputs, tag.columns(Side::Inputs)), role)?;
        Self::with_biases(matrix, inputs, &layers, Tag { block: Some(block), ..tag })
    }

    pub(super) fn with_biases(
        matrix: Matrix,
        inputs: usize,
        parts: &[(Weights, Outputs)],
        tag: Tag,
    ) -> Result<Self> {
        // `transformers` has no output to compare a part with.
        let module = |(weights, outputs): &(Weights, Outputs)| {
            (weights.module() + if outputs.is_whole() { "" } else { ", in part" }, outputs.count())
        };
        let modules = parts.iter().map(module).collect();
        let (layer_device, block) = (parts[0].0.layer_device(), parts[0].0.block);
        let mut linear = Self {
            matrix,
            bias: None,
            lora: Lora::load(parts, inputs, tag.columns(Side::Inputs))?,
            inputs,
            modules,
            layer_device,
            block,
            tag,
        };
        parts[0].0.note_matmul(inputs, linear.outputs());
        if parts.iter().any(|(weights, _)| weights.contains("bias")) {
            let bias = |(weights, outputs): &(Weights, Outputs)| {
                if weights.contains("bias") {
                    Ok(outputs.pick(&weights.values("bias", &[outputs.stored()])?))
                } else {
                    Ok(vec![0.0; outputs.own_count()])
                }
            };
            let biases = parts.iter().map(bias).collect::<Result<Vec<_>>>()?;
            linear.place_bias(&parts[0].0, biases.concat());
        }
        Ok(linear)
    }

    /// With `bias` in place of its own. It has a value for each output.
    pub fn with_bias(mut self, weights: &Weights, bias: Vec<f32>) -> Result<Self> {
        let outputs = bias.len();
        self.expect([self.inputs, outputs])?;
        let own =
            self.tag.columns(Side::Outputs).iter().fold(bias, |all, own| own.pick(&all, outputs, outputs));
        self.place_bias(weights, own);
        Ok(self)
    }

    /// Of ranks that add up their outputs, only the leader has it.
    fn place_bias(&mut self, weights: &Weights, bias: Vec<f32>) {
        let is_others =
            self.tag.columns(Side::Inputs).and(self.tag.link()).is_some_and(|link| !link.team.is_leader());
        let shape = [bias.len()];
        self.bias = (!is_others).then(|| weights.place(bias, shape));
    }

    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.after(x, None)
    }

    /// `self.forward(norm.forward(x))`, in less time.
    pub fn forward_normed(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2> {
        self.after(x, Some(norm))
    }

    /// `self.forward(activation(gate) * up)`, where a row of `x` is `[gate, up]`.
    pub fn forward_gated(&self, x: Tensor<2>, activation: Activation) -> Tensor<2> {
        self.layer_device.visit(x, |x| self.fused(x, Before::Gate(activation), None))
    }

    /// `self.forward(x) + residual`, in less time.
    pub fn forward_plus(&self, x: Tensor<2>, residual: Tensor<2>) -> Tensor<2> {
        let x = self.layer_device.receive(x);
        self.layer_device.carry(residual, |residual| self.fused(x, Before::Nothing, Some(residual)))
    }

    /// `values * sigmoid(self.forward_normed(x, norm)) + residual`, in less time. With fewer outputs than `values` has
    /// columns, each is for an equal run of them. The norm and the residual may be `None`.
    pub fn gate<'a>(
        &self,
        x: Tensor<2>,
        norm: impl Into<Option<&'a Norm>>,
        values: Tensor<2>,
        residual: impl Into<Option<Tensor<2>>>,
    ) -> Tensor<2> {
        let (place, residual, kernels) = (&self.layer_device, residual.into(), self.kernels());
        let logits = place.receive(self.after(x, norm.into()));
        let residual = residual.map(|residual| place.receive(residual));
        place.visit(values, |values| ops::sigmoid_gate(values, logits, residual, kernels))
    }

    pub(super) fn after(&self, x: Tensor<2>, norm: Option<&Norm>) -> Tensor<2> {
        self.with_input(x, norm, |x, before| self.fused(x, before, None))
    }

    pub(super) fn can_gate(&self) -> bool {
        self.bias.is_none() && self.lora.is_none() && self.matrix.can_gate()
    }

    /// The activation of the first half of the outputs, times the second half.
    pub(super) fn gated_after(&self, x: Tensor<2>, norm: Option<&Norm>, activation: Activation) -> Tensor<2> {
        self.with_input(x, norm, |x, before| {
            self.admit(&x, before);
            ops::gated(x, before, &self.matrix, activation)
        })
    }

    fn with_input(
        &self,
        x: Tensor<2>,
        norm: Option<&Norm>,
        run: impl FnOnce(Tensor<2>, Before) -> Tensor<2>,
    ) -> Tensor<2> {
        match norm {
            Some(norm) if norm.layer_device != self.layer_device => {
                self.with_input(norm.forward(x), None, run)
            }
            Some(norm) => self.layer_device.visit(x, |x| {
                norm.trace(&x);
                run(x, norm.before())
            }),
            None => self.layer_device.visit(x, |x| run(x, Before::Nothing)),
        }
    }

    pub(super) fn fused(&self, x: Tensor<2>, before: Before, residual: Option<Tensor<2>>) -> Tensor<2> {
        self.admit(&x, before);
        let fits = |residual: &Tensor<2>| residual.dims() == [x.dims()[0], self.outputs()];
        assert!(
            residual.as_ref().is_none_or(fits),
            "`{}` is added to rows of another width",
            self.modules[0].0
        );
        let Some(own) = self.tag.columns(Side::Inputs) else { return self.matmul(x, before, residual) };
        let (x, before) = match before {
            _ if before.output_shape(x.dims())[1] == own.count() => (x, before),
            Before::Nothing => (shard::narrowed(x, Some(own)), before),
            _ => {
                (shard::narrowed(ops::transform(x, before, None, self.kernels()), Some(own)), Before::Nothing)
            }
        };
        self.tag.summed(residual, |residual| self.matmul(x, before, residual))
    }

    pub(super) fn kernels(&self) -> Kernels {
        if matches!(self.matrix, Matrix::Plain(_)) { Kernels::Plain } else { Kernels::Fused }
    }

    fn matmul(&self, x: Tensor<2>, before: Before, residual: Option<Tensor<2>>) -> Tensor<2> {
        let residual = self.lora.iter().fold(residual, |sum, lora| Some(lora.add(x.clone(), before, sum)));
        ops::matmul(x, before, &self.matrix, self.bias.clone(), residual)
    }

    /// Checks an input's width, and traces each stacked layer's output for it.
    fn admit(&self, x: &Tensor<2>, before: Before) {
        let [_, width] = before.output_shape(x.dims());
        if self.tag.columns(Side::Inputs).map(Columns::count) != Some(width) {
            assert_eq!(width, self.inputs, "`{}` was given rows of another width", self.modules[0].0);
        }
        let mut first = 0;
        for (module, outputs) in &self.modules {
            trace::note(module, || self.matmul(x.clone(), before, None).narrow(1, first, *outputs));
            first += outputs;
        }
    }

    pub(super) fn outputs(&self) -> usize {
        self.modules.iter().map(|(_, outputs)| outputs).sum()
    }

    /// Refuses a layer that does not have the `[inputs, outputs]` that its neighbours call for.
    pub(super) fn expect(&self, shape: [usize; 2]) -> Result<()> {
        let (module, own) = (&self.modules[0].0, [self.inputs, self.outputs()]);
        if own == shape {
            return Ok(());
        }
        Err(Error::new(format!(
            "`{module}` has [inputs, outputs] of {own:?}, but its place calls for {shape:?}"
        )))
    }
}

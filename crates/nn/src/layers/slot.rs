//! A recurrence of the model's own.

use burn::tensor::Tensor;

use crate::device_map::LayerDevice;
use crate::{Error, Result, Step, Weights, ops};

/// A state of a fixed size for each sequence, which starts as zeros. The engine batches it, shares it between
/// prompts that begin alike, and takes it back. Call it once in each `forward`, on a row for every token.
pub struct Slot {
    layer: usize,
    layer_device: LayerDevice,
}

impl Slot {
    /// Declares a state of `width` values.
    pub fn new(weights: &Weights, width: usize) -> Result<Self> {
        if width == 0 {
            return Err(Error::new("a slot needs at least one value"));
        }
        // With the model's own tensors, which `advance` may use.
        let weights = weights.outside_blocks();
        Ok(Self { layer: weights.slot_layer(width, true), layer_device: weights.layer_device() })
    }

    /// Takes each sequence through its rows of `x`. `advance` gets the states of some sequences and the next row of
    /// each, and gives their new states and their outputs. A prompt takes one call for each token, outside any graph.
    pub fn scan(
        &self,
        x: Tensor<2>,
        step: &Step,
        advance: impl Fn(Tensor<2>, Tensor<2>) -> (Tensor<2>, Tensor<2>),
    ) -> Tensor<2> {
        assert_eq!(x.dims()[0], step.rows(), "a recurrence needs a row for each token of the step");
        self.layer_device.visit(x, |x| ops::scan(x, self.layer, step, advance))
    }
}

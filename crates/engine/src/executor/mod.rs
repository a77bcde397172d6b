//! Running one step of a model, and drawing its tokens.

#[cfg(feature = "gpu")]
mod card;
mod host;

use std::rc::Rc;

use burn::tensor::{Int, Tensor};
use portfire_nn::{Cache, Model, Placement, Rows, Step};
use portfire_sched::Batch;

use crate::{Options, Result};

/// A loaded model, and what it runs on.
#[derive(Clone)]
pub struct Parts {
    pub model: Rc<dyn Model>,
    pub cache: Rc<Cache>,
    /// The first device.
    pub placement: Placement,
}

impl Parts {
    fn logits(&self, tokens: Tensor<1, Int>, step: &Step, rows: usize) -> Tensor<2> {
        let logits = self.model.forward(tokens, step);
        assert_eq!(
            logits.dims(),
            [rows, self.model.vocabulary()],
            "the logits must have a row for each sampled token"
        );
        logits
    }

    /// The logits of every row of `batch`.
    pub fn score(&self, batch: &Batch) -> Tensor<2> {
        let (tokens, step) = self.cache.inputs(batch, Rows::All);
        self.logits(tokens, &step, batch.rows())
    }
}

/// For each span of a batch.
pub struct Outcome {
    /// `None` where the logits were not finite.
    pub tokens: Vec<Option<u32>>,
    /// Rows of the vocabulary's width. May be empty unless they were asked for.
    pub logits: Vec<f32>,
}

/// Waits for a step that has been started.
pub type Pending = Box<dyn FnOnce() -> Result<Outcome>>;

pub trait Executor {
    fn start(&mut self, batch: &Batch, wants_logits: bool) -> Result<Pending>;

    /// Whether a step can be started on tokens that the one before it has yet to draw.
    fn looks_ahead(&self) -> bool;

    /// Whether decode steps replay a graph of the driver's.
    fn has_hardware_graph(&self) -> bool;

    fn parts(&self) -> &Parts;
}

#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
pub fn new(parts: Parts, options: &Options) -> Result<Box<dyn Executor>> {
    #[cfg(feature = "gpu")]
    if let Some(gpu) = parts.placement.gpu().filter(|_| !parts.cache.spread.is_split()).cloned() {
        return Ok(Box::new(card::OnCard::new(parts, gpu, options)?));
    }
    Ok(Box::new(host::OnHost(parts)))
}

//! Running one step of a model, and sampling its tokens.

#[cfg(feature = "gpu")]
mod card;
mod crew;
#[cfg(feature = "gpu")]
mod graphs;
mod host;

use std::ops::Range;
use std::rc::Rc;

use burn::tensor::{DType, Device, Int, Tensor};
use portfire_core::Shortlist;
use portfire_nn::{Cache, Ends, Guesses, Head, Model, Placement, Rows, Step};
use portfire_ranks::Wait;
use portfire_sched::{Batch, Edits, Move};

use crate::error::{guarded, read_bytes};
use crate::{Options, Result, device};
pub use crew::{Crew, obey};

/// A loaded model, and what it runs on.
#[derive(Clone)]
pub struct Parts {
    pub model: Rc<dyn Model>,
    /// Only for a model that has [`ends`](Model::ends).
    pub head: Option<Rc<dyn Head>>,
    pub cache: Rc<Cache>,
    /// The first device.
    pub placement: Placement,
}

impl Parts {
    fn logits(&self, tokens: Tensor<1, Int>, step: &Step, rows: usize) -> Tensor<2> {
        let logits = step.with_adapters(|| self.model.forward(self.leaders(tokens), step));
        assert_eq!(
            logits.dims(),
            [rows, self.model.vocabulary()],
            "the logits must have a row for each sampled token"
        );
        logits
    }

    /// Runs `batch` eagerly.
    pub fn logits_of(&self, batch: &Batch, rows: Rows) -> Tensor<2> {
        let (tokens, step) = self.cache.inputs(batch, rows);
        self.logits(tokens, &step, if rows == Rows::All { batch.rows() } else { batch.outputs() })
    }

    /// As [`Executor::shortlists`], from an eager step whose logits the host reads.
    pub fn shortlists(
        &self,
        batch: &Batch,
        apart: &[Vec<u32>],
        count: usize,
    ) -> Result<Pending<Vec<Shortlist>>> {
        let mut logits = read_bytes(self.logits_of(batch, Rows::Last))?;
        let lists = portfire_cpu::shortlists(bytemuck::cast_slice_mut(&mut logits), apart, count);
        Ok(Box::new(|| Ok(lists)))
    }

    pub fn is_on_card(&self) -> bool {
        self.placement.device != Device::flex()
    }

    /// Every rank samples, but unlike cards round differently, and only the leader applies masks and penalties.
    fn leaders(&self, tokens: Tensor<1, Int>) -> Tensor<1, Int> {
        let Some(link) = self.cache.device_map.link() else { return tokens };
        let ids = link.broadcast(tokens.float().unsqueeze()).squeeze_dim::<1>(0).int().cast(DType::I32);
        // A sum that the alarm has cut short holds anything.
        ids.clamp(0, self.model.vocabulary() as i32 - 1)
    }

    /// The greatest over the ranks, which must decide alike.
    fn most(&self, own: u64) -> Result<u64> {
        let Some(link) = self.cache.device_map.link() else { return Ok(own) };
        Ok(link.team.gather(&own)?.into_iter().fold(own, u64::max))
    }

    fn on_any_rank(&self, holds: bool) -> Result<bool> {
        Ok(self.most(holds.into())? > 0)
    }

    fn head(&self) -> Option<(&dyn Head, Ends<'_>)> {
        self.head.as_deref().zip(self.model.ends())
    }

    /// A step of the head alone.
    fn guess(&self, tokens: Tensor<1, Int>, step: &Step) -> Guesses {
        let (head, ends) = self.head().expect("only a model with a head has its steps");
        step.with_adapters(|| head.guess(self.leaders(tokens), step.states(), ends, step))
    }

    /// Shows any head the step that the model has just run. `next` gives the token after each row.
    fn observe(&self, next: impl FnOnce() -> Tensor<1, Int>, step: &Step) -> Option<Tensor<2>> {
        self.head()
            .and_then(|(head, ends)| step.with_adapters(|| head.observe(self.leaders(next()), ends, step)))
    }
}

/// For each output of a batch.
#[derive(Default)]
pub struct Outcome {
    /// `None` where the logits were not finite.
    pub tokens: Vec<Option<u32>>,
    /// Rows of the vocabulary's width, for the outputs that were asked for.
    pub logits: Vec<f32>,
    /// What a head can go on from. Empty without one, and in a batch too large for guesses.
    pub states: Vec<f32>,
}

/// Waits for a step that has been started.
pub type Pending<T = Outcome> = Box<dyn FnOnce() -> Result<T>>;

pub trait Executor {
    /// Records a graph for `batch`, if one is due. False if that failed, and so lost all that the cache held and
    /// every step in flight.
    fn prepare(&mut self, _batch: &Batch) -> Result<bool> {
        Ok(true)
    }

    /// The host is to get those outputs' `logits`.
    fn start(&mut self, batch: &Batch, logits: Range<usize>) -> Result<Pending>;

    /// Samples the latest step again, which ran `batch`, with `edits` to the logits of the outputs that they name. A step
    /// that is started after this is fed those tokens. Of the outcome, only they count.
    fn resample(&mut self, batch: &Batch, edits: &[(usize, Edits)]) -> Pending;

    /// Starts a step that gives each output's `count` best tokens beside those that are set `apart`.
    fn shortlists(
        &mut self,
        batch: &Batch,
        apart: &[Vec<u32>],
        count: usize,
    ) -> Result<Pending<Vec<Shortlist>>> {
        self.parts().shortlists(batch, apart, count)
    }

    /// Runs a step eagerly, and gives the logits of every row.
    fn logits(&mut self, batch: &Batch) -> Result<Tensor<2>> {
        Ok(self.parts().logits_of(batch, Rows::All))
    }

    /// As [`Cache::fit_ranges`], for these steps.
    fn fit_ranges(&mut self, batches: &[Batch]) -> Result<bool> {
        let parts = self.parts();
        let run = || batches.iter().for_each(|batch| drop(parts.logits_of(batch, Rows::Last)));
        parts.on_any_rank(parts.cache.fit_ranges(run))
    }

    /// Moves pages and slots to and from the host.
    fn exchange(&mut self, moves: &[Move]) -> Result<()> {
        Ok(self.parts().cache.exchange(moves)?)
    }

    /// Starts afresh after a failed step. An error means that the device is lost.
    fn recover(&mut self) -> Result<()> {
        guarded(|| {
            self.forget();
            device::renew(&self.parts().cache)
        })
    }

    /// Says that steps will recur, so that each shape is worth a graph from the first.
    fn expect_repeats(&mut self) {}

    /// Drops every graph, and the tokens that steps have sampled.
    fn forget(&mut self) {}

    /// Whether a step can be started on tokens that the one before it has yet to sample.
    fn looks_ahead(&self) -> bool;

    /// Whether steps replay a graph of the driver's.
    fn has_hardware_graph(&self) -> bool;

    fn parts(&self) -> &Parts;
}

/// The graphs of prompts may take `graph_room` bytes. Ranks must all call it.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
pub fn new(parts: Parts, options: &Options, graph_room: u64) -> Result<Box<dyn Executor>> {
    // However long the others take to load.
    parts.most(0)?;
    let devices = parts.cache.device_map.clone();
    let _watch = devices.alarm().map(|alarm| alarm.watch(Wait::Compilation));
    #[cfg(feature = "gpu")]
    if let Some(gpu) =
        parts.placement.gpu().filter(|_| !devices.is_split() || devices.relay.is_some()).cloned()
    {
        let own = Box::new(card::OnCard::new(parts, gpu, options, graph_room)?);
        devices.link().map(|link| link.team.barrier()).transpose()?;
        return Ok(match &devices.relay {
            Some(relay) => Box::new(Crew::new(own, relay.alarm.clone(), None)),
            None => own,
        });
    }
    Ok(Box::new(host::OnHost { parts, logits: Vec::new() }))
}

//! A translation model's encoder and decoder on a device. The decoder runs as any language model does.

use std::ops::ControlFlow;
use std::rc::Rc;

use portfire_core::Shortlist;
use portfire_devices::{Backend, Card};
use portfire_nn::{Capacity, Rows, TranslationModel};
use portfire_sched::{Batch, PAGE};
use portfire_translate::{Decoding, Hypothesis, Job, Network, Room};

use crate::error::device_failure;
use crate::executor::{self, Executor, Parts, Pending};
use crate::load::Loader;
use crate::plan::Demands;
use crate::{Error, Result, device, registry};

/// The longest text of a model whose positions have no end.
const USUAL_CONTEXT: usize = 1024;
/// The logits and the beams in a step: on the CPU, whose caches they should fit, and on a card.
const STEP_SIZES: [(usize, usize); 2] = [(1 << 22, 128), (1 << 25, 256)];
pub const MOST_BEAMS: usize = 32;
/// A step of the encoder, unless one source may have more.
const SOURCE_TOKENS: usize = 2048;

pub struct OnDevice {
    pub card: Card,
    pub kernels: &'static str,
    pub model: Rc<dyn TranslationModel>,
    pub decoder: Box<dyn Executor>,
    /// While ranges are measured, which no graph would do.
    is_eager: bool,
}

impl OnDevice {
    pub fn load(loader: Loader) -> Result<Self> {
        let (build, options) = (registry::translation(loader.checkpoint.config())?, loader.options);
        let (ledger, measured) = loader.measure(&build)?;
        let (vocabulary, longest) = (measured.vocabulary(), measured.max_source());
        let context = measured.max_context().unwrap_or(USUAL_CONTEXT);
        drop(measured);
        let (logits, most) = STEP_SIZES[usize::from(loader.card.backend != Backend::Cpu)];
        let rows = 1 << (logits / vocabulary).clamp(MOST_BEAMS, most).ilog2();
        let capacity = Capacity {
            sequences: rows,
            context,
            // Beams share all but their last few pages.
            pool: Some((2 * steps_under_way(&loader.card) + 1) * rows * PAGE + 2 * context),
            step_tokens: longest.max(SOURCE_TOKENS),
            source_pages: rows + 2 * longest.div_ceil(PAGE),
            forks: true,
            ..Capacity::default()
        };
        let advice = Some("--quant q8_0 or another --device");
        let plan = loader.plan(
            &build,
            &ledger,
            Demands { capacity, is_firm: true, vocabulary, outputs: rows, advice },
        )?;
        let (model, cache) = loader.load(&build, &ledger, &plan)?;
        let (kernels, model) = (loader.kernels(&cache), Rc::<dyn TranslationModel>::from(model));
        let parts = Parts { model: model.clone(), head: None, cache, placement: loader.placement };
        Ok(Self {
            card: loader.card,
            kernels,
            model,
            decoder: executor::new(parts, options, 0)?,
            is_eager: false,
        })
    }

    /// The most tokens in a text, the decoder's first among them.
    pub fn context(&self) -> usize {
        self.decoder.parts().cache.capacity.context
    }

    /// As [`portfire_translate::run`]. Where a step overflows, the cache's ranges are fitted, and all runs again.
    pub fn run(
        &mut self,
        decoding: &Decoding,
        jobs: &[Job],
        goes_on: &mut dyn FnMut(&[usize]) -> ControlFlow<()>,
    ) -> Result<Vec<Vec<Hypothesis>>> {
        loop {
            let (outcome, cache) =
                (portfire_translate::run(self, decoding, jobs, goes_on), self.decoder.parts().cache.clone());
            self.is_eager = matches!(outcome, Err(Error::NonFinite));
            let measure = || drop(portfire_translate::run(self, decoding, jobs, &mut |_| goes_on(&[])));
            let has_changed = matches!(outcome, Err(Error::NonFinite)) && cache.fit_ranges(measure);
            self.is_eager = false;
            if !has_changed {
                return outcome;
            }
            log::info!("this model's keys or values pass f16's range, so they are scaled");
            self.decoder.forget();
        }
    }

    /// After a step has failed. An error means that the device is lost.
    pub fn recover(&mut self) -> Result<()> {
        self.is_eager = false;
        self.decoder.recover()
    }
}

impl Network for OnDevice {
    type Error = Error;

    fn room(&self) -> Room {
        let capacity = self.decoder.parts().cache.capacity;
        let (pages, source_pages) = (capacity.scratch_page(), capacity.source_pages);
        Room {
            steps: steps_under_way(&self.card),
            rows: capacity.sequences,
            pages,
            source_pages,
            source_tokens: capacity.step_tokens,
        }
    }

    fn encode(&mut self, batch: &Batch) -> Result<()> {
        let Parts { cache, placement, .. } = self.decoder.parts();
        let _turn = device::take_turn(placement);
        let (tokens, step) = cache.inputs(batch, Rows::All);
        self.model.remember(self.model.encode(tokens, &step), &step);
        Ok(())
    }

    fn start(&mut self, batch: &Batch, apart: &[Vec<u32>], count: usize) -> Result<Pending<Vec<Shortlist>>> {
        let placement = self.decoder.parts().placement.clone();
        let _turn = device::take_turn(&placement);
        if self.is_eager {
            return self.decoder.parts().shortlists(batch, apart, count);
        }
        if !self.decoder.prepare(batch)? {
            return Err(device_failure("a step could not be recorded; later ones run eagerly"));
        }
        let pending = self.decoder.shortlists(batch, apart, count)?;
        Ok(Box::new(move || {
            let _turn = device::take_turn(&placement);
            pending()
        }))
    }
}

/// A card runs one set of beams while the host chooses among another's.
fn steps_under_way(card: &Card) -> usize {
    if card.backend == Backend::Cpu { 1 } else { 2 }
}

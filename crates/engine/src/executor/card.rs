//! Steps that stay on the card. Tokens are drawn there and fed from there, so the host only queues work
//! and reads results. A decode step is one replay of the graph for its batch size.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use burn::tensor::{Graph, capture};
use cubecl::client::Client;
use cubecl::server::Handle;
use portfire_nn::{Gpu, NON_FINITE, Rows, StepBuffer, buffer_of};
use portfire_sched::{Batch, Span};

use super::{Executor, Outcome, Parts, Pending};
use crate::error::device_failure;
use crate::{Options, Result, progress};

/// A decode step for some number of sequences. Its output is the buffer of the logits.
struct Recorded {
    buffer: StepBuffer,
    graph: Graph<Option<Handle>, Box<dyn FnMut() -> Option<Handle>>>,
}

pub struct OnCard {
    parts: Parts,
    gpu: Gpu,
    /// Leaked, since a read in flight borrows it. It is one small handle for each model loaded.
    reader: &'static Client,
    /// The latest step's token for each span.
    drawn: Handle,
    /// By number of sequences, a power of two. `None` where graphs are not to be used.
    graphs: Option<HashMap<usize, Recorded>>,
}

impl OnCard {
    pub fn new(parts: Parts, gpu: Gpu, options: &Options) -> Result<Self> {
        let reader = Box::leak(Box::new(gpu.client.clone()));
        let mut card = Self { drawn: no_tokens(&gpu, &parts), parts, gpu, reader, graphs: None };
        // Now, so that no kernel compiles in the middle of a reply, and a failure to load shows as one.
        let waiting = progress::waiting("compiling kernels");
        // A replay would not do again what the host does for a plain twin, or for a missing expert.
        let cache = &card.parts.cache;
        let wants_graphs = options.graphs && !cache.has_plain_layer() && !cache.spread.misses_reach_host();
        if wants_graphs {
            card.graphs = card.record(1)?.map(|recorded| HashMap::from([(1, recorded)]));
        }
        card.start(&card.padded(&Batch::default(), 1), false)?()?;
        drop(waiting);
        if wants_graphs && card.graphs.is_none() {
            log::warn!(
                "this model's steps run eagerly, and so decode more slowly: the device cannot record them as a graph\n  \
                 a `forward` that reads a tensor back has this effect, and on Vulkan one that uploads data"
            );
        }
        Ok(card)
    }

    fn padded(&self, batch: &Batch, sequences: usize) -> Batch {
        let mut batch = batch.clone();
        batch.spans.resize_with(sequences, || Span::filler(self.parts.cache.capacity.scratch_page() as u32));
        batch
    }

    fn buffer(&self, batch: &Batch) -> StepBuffer {
        StepBuffer::new(&self.parts.placement, &self.gpu, &self.parts.cache, batch)
    }

    /// Queues a step's kernels, and gives the buffer of its logits.
    fn work(&self, buffer: &StepBuffer, sequences: usize) -> impl Fn() -> Handle + use<> {
        let (parts, buffer, drawn) = (self.parts.clone(), buffer.clone(), self.drawn.clone());
        move || {
            let logits = buffer_of(parts.logits(buffer.tokens(&drawn), &buffer.step(Rows::Last), sequences));
            buffer.draw(&logits, parts.model.vocabulary(), &drawn);
            logits
        }
    }

    /// `None` if the step cannot be recorded. All graphs, the cache and the drawn tokens are then gone,
    /// since a failed recording can leave every buffer that it wrote unreadable.
    fn record(&mut self, sequences: usize) -> Result<Option<Recorded>> {
        // Recording runs the step a few times, on the scratch page, and so overwrites the drawn tokens.
        let drawn = self.gpu.client.read_one(self.drawn.clone()).map_err(device_failure)?;
        let buffer = self.buffer(&self.padded(&Batch::default(), sequences));
        let (work, mut has_failed) = (self.work(&buffer, sequences), false);
        // A panic must not get past `capture`, which would leave the device recording.
        let attempt = move || {
            let logits = (!has_failed).then(|| catch_unwind(AssertUnwindSafe(&work)).ok()).flatten();
            has_failed = logits.is_none();
            logits
        };
        let recorded = Recorded { buffer, graph: capture(&self.parts.placement.device, Box::new(attempt)) };
        if recorded.graph.is_hardware() && recorded.graph.output().is_some() {
            self.gpu.client.write(&self.drawn, drawn);
            return Ok(Some(recorded));
        }
        drop((recorded, self.graphs.take()));
        let cache =
            Rc::get_mut(&mut self.parts.cache).ok_or_else(|| device_failure("the model kept a `Step`"))?;
        cache.renew();
        self.drawn = no_tokens(&self.gpu, &self.parts);
        Ok(None)
    }

    fn queue(&mut self, batch: &Batch) -> Result<Handle> {
        let sequences = batch.spans.len().next_power_of_two();
        let Some(graphs) = self.graphs.as_mut().filter(|_| batch.is_decode()) else {
            return Ok(self.work(&self.buffer(batch), batch.spans.len())());
        };
        let mut recorded = match graphs.remove(&sequences) {
            Some(recorded) => recorded,
            None => self.record(sequences)?.ok_or_else(|| {
                device_failure(format!(
                    "a step of {sequences} sequences could not be recorded; later ones run eagerly"
                ))
            })?,
        };
        recorded.buffer.write(&self.padded(batch, sequences));
        // SAFETY: the graph's closure keeps the weights, the cache and both buffers alive, and this one
        // thread queues every write, replay and read in order.
        let logits = unsafe { recorded.graph.replay() }.clone();
        self.graphs.get_or_insert_default().insert(sequences, recorded);
        Ok(logits.expect("a recorded step has logits"))
    }
}

fn no_tokens(gpu: &Gpu, parts: &Parts) -> Handle {
    gpu.client.create_from_slice(&vec![0; 4 * parts.cache.capacity.sequences.next_power_of_two()])
}

impl Executor for OnCard {
    fn start(&mut self, batch: &Batch, wants_logits: bool) -> Result<Pending> {
        let logits = self.queue(batch)?;
        // The copy is queued here, ahead of the next step, which writes the same buffers.
        let read = self
            .reader
            .read_async([self.drawn.clone()].into_iter().chain(wants_logits.then_some(logits)).collect());
        Ok(Box::new(|| {
            let buffers = cubecl::future::block_on(read).map_err(device_failure)?;
            let drawn = bytemuck::pod_collect_to_vec::<u8, u32>(&buffers[0]);
            let tokens = drawn.into_iter().map(|token| (token != NON_FINITE).then_some(token)).collect();
            Ok(Outcome {
                tokens,
                logits: buffers.get(1).map(|bytes| bytemuck::pod_collect_to_vec(bytes)).unwrap_or_default(),
            })
        }))
    }

    fn looks_ahead(&self) -> bool {
        true
    }

    fn has_hardware_graph(&self) -> bool {
        self.graphs.is_some()
    }

    fn parts(&self) -> &Parts {
        &self.parts
    }
}

//! Steps that stay on the card. Tokens are drawn there and fed from there, so the host only queues work
//! and reads results. A decode step is one replay of the graph for its batch size.

use std::collections::HashMap;

use burn::tensor::{Graph, Tensor, capture};
use cubecl::client::Client;
use cubecl::server::Handle;
use portfire_nn::{Gpu, NON_FINITE, Rows, StepBuffer, buffer_of};
use portfire_sched::{Batch, PAGE, Span};

use super::{Executor, Outcome, Parts, Pending};
use crate::error::device_failure;
use crate::{Options, Result, progress};

/// Queues a step's kernels, and gives the buffer of its logits.
type Work = Box<dyn FnMut() -> Handle>;

pub struct OnCard {
    parts: Parts,
    gpu: Gpu,
    /// Leaked, since a read in flight borrows it. It is one small handle for each model loaded.
    reader: &'static Client,
    /// The latest step's token for each span.
    drawn: Handle,
    /// By number of sequences, a power of two. `None` where graphs are not to be used.
    graphs: Option<HashMap<usize, (StepBuffer, Graph<Handle, Work>)>>,
    max_pages: usize,
}

impl OnCard {
    pub fn new(parts: Parts, gpu: Gpu, options: &Options, context: usize) -> Result<Self> {
        let drawn = gpu.client.create_from_slice(&vec![0; 4 * options.sequences.next_power_of_two()]);
        let reader = Box::leak(Box::new(gpu.client.clone()));
        // A plain twin reads the step on the host, which a replay would not do again.
        let graphs = (options.graphs && !parts.cache.has_plain_layer()).then(HashMap::new);
        let mut card = Self { parts, gpu, reader, drawn, graphs, max_pages: context.div_ceil(PAGE) };
        // Now, so that no kernel compiles in the middle of a reply, and a failure to load shows as one.
        let _waiting = progress::waiting("compiling kernels");
        card.start(&card.padded(&Batch::default(), 1), false)?()?;
        Ok(card)
    }

    fn padded(&self, batch: &Batch, sequences: usize) -> Batch {
        let mut batch = batch.clone();
        batch.spans.resize_with(sequences, || Span::filler(self.parts.scratch_page));
        batch
    }

    fn buffer(&self, batch: &Batch) -> StepBuffer {
        StepBuffer::new(&self.parts.placement, &self.gpu, &self.parts.cache, batch, self.max_pages)
    }

    fn work(&self, buffer: &StepBuffer, sequences: usize) -> Work {
        let (parts, buffer, drawn) = (self.parts.clone(), buffer.clone(), self.drawn.clone());
        Box::new(move || {
            let logits = buffer_of(parts.logits(buffer.tokens(&drawn), &buffer.step(Rows::Last), sequences));
            buffer.draw(&logits, parts.model.vocabulary(), &drawn);
            logits
        })
    }

    fn record(&self, sequences: usize) -> Result<(StepBuffer, Graph<Handle, Work>)> {
        // Recording runs the step a few times, on the scratch page, and so overwrites the drawn tokens.
        let drawn = self.gpu.client.read_one(self.drawn.clone()).map_err(device_failure)?;
        let buffer = self.buffer(&self.padded(&Batch::default(), sequences));
        let graph = capture(&self.parts.placement.device, self.work(&buffer, sequences));
        if !graph.is_hardware() {
            log::warn!("the device could not record a decode step as a graph: decoding will be slower");
        }
        self.gpu.client.write(&self.drawn, drawn);
        Ok((buffer, graph))
    }

    fn queue(&mut self, batch: &Batch) -> Result<Handle> {
        let sequences = batch.spans.len().next_power_of_two();
        let Some(mut graphs) = self.graphs.take_if(|_| batch.is_decode()) else {
            return Ok(self.work(&self.buffer(batch), batch.spans.len())());
        };
        let recorded = graphs.remove(&sequences).map_or_else(|| self.record(sequences), Ok);
        let padded = self.padded(batch, sequences);
        let (buffer, graph) = self.graphs.insert(graphs).entry(sequences).or_insert(recorded?);
        buffer.write(&padded);
        // SAFETY: the graph's closure keeps the weights, the cache and both buffers alive, and this one
        // thread queues every write, replay and read in order.
        Ok(unsafe { graph.replay() }.clone())
    }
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

    fn score(&mut self, batch: &Batch) -> Tensor<2> {
        let buffer = self.buffer(batch);
        self.parts.logits(buffer.tokens(&self.drawn), &buffer.step(Rows::All), batch.rows())
    }

    fn looks_ahead(&self) -> bool {
        true
    }

    fn has_hardware_graph(&self) -> bool {
        self.graphs.as_ref().is_some_and(|graphs| graphs.values().all(|(_, graph)| graph.is_hardware()))
    }

    fn parts(&self) -> &Parts {
        &self.parts
    }
}

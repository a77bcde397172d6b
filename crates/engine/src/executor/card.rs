//! Steps that stay on the card. Tokens are sampled there and fed from there, so the host only queues work
//! and reads results. A step is one replay of the graph for its shape.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cubecl::client::Client;
use cubecl::server::Handle;
use portfire_core::Shortlist;
use portfire_nn::{
    BatchShape, Gpu, NON_FINITE, Recording, Rows, StepBuffer, buffer_of, compile_ahead, shortlists_on_card,
};
use portfire_sched::{Batch, Edits, MAX_CHECKED, Span, Token};

use super::graphs::Graphs;
use super::{Executor, Outcome, Parts, Pending};
use crate::error::{device_failure, guarded};
use crate::{Options, Result, progress, ranks};

/// The card finds the tokens of a shortlist one after another, so the host makes longer ones.
const LONGEST_SHORTLIST: usize = 64;

/// What a step leaves on the card, beside its tokens.
#[derive(Clone)]
struct Output {
    /// It has the settings for sampling.
    buffer: StepBuffer,
    logits: Handle,
    /// For a head, with the width of a row.
    states: Option<(Handle, usize)>,
}

/// A step of some shape.
struct Recorded {
    graphs: Recording,
    /// Each replay fills it anew.
    output: Output,
    /// The same step, eagerly. It keeps alive all that the graphs use.
    work: Box<dyn Fn() -> Output>,
}

pub struct OnCard {
    parts: Parts,
    /// The first of the model's cards.
    gpu: Gpu,
    /// Leaked, since a read in flight borrows it. It is one small handle for each model loaded.
    reader: &'static Client,
    /// The latest step's token for each output. Made when a step first needs it.
    sampled: Option<Handle>,
    /// The latest step's.
    latest: Option<Output>,
    /// `None` where graphs are not to be used.
    graphs: Option<Graphs<Recorded>>,
    /// Whether a replay has been seen to be wrong.
    misreplays: bool,
}

impl OnCard {
    pub fn new(parts: Parts, gpu: Gpu, options: &Options, graph_room: u64) -> Result<Self> {
        // A replay would not do again what the host does for a table, a plain reference or a missing expert.
        let cache = &parts.cache;
        let is_led_by_host = cache.is_host_led
            || cache.has_plain_layer()
            || cache.device_map.misses_reach_host()
            || cache.device_map.link().is_some_and(|link| !link.is_recordable());
        let wants_graphs = options.graphs && !parts.on_any_rank(is_led_by_host)?;
        let (graph_room, tile) =
            (!parts.most(!graph_room)?, parts.most(gpu.tuning.wide.tokens as u64)? as usize);
        let host_leads_prompts = cache.has_scanned_layer() || cache.device_map.offloads();
        let room = (!host_leads_prompts).then_some(graph_room);
        let graphs = wants_graphs.then(|| Graphs::new(cache.capacity, tile, room));
        let reader = Box::leak(Box::new(gpu.client.clone()));
        let mut card = Self { sampled: None, latest: None, parts, gpu, reader, graphs, misreplays: false };
        // Now, so that no kernel compiles in the middle of a reply, and a failure to load shows as one.
        let waiting = progress::begin("compiling kernels");
        let batch = Batch { spans: vec![card.filler()] };
        card.prepare(&batch)?;
        card.start(&batch, 0..0)?()?;
        drop(waiting);
        if wants_graphs && card.graphs.is_none() && !card.misreplays && !ranks::is_follower() {
            log::warn!(
                "this model's steps run eagerly, and so decode more slowly: the device cannot record them as a graph\n  \
                 a `forward` that reads a tensor back has this effect, and on Vulkan one that uploads data"
            );
        }
        Ok(card)
    }

    fn filler(&self) -> Span {
        Span::filler(self.parts.cache.capacity.scratch_page() as u32)
    }

    /// A step for no sequence. In a decode step each row is one, so those have the scratch page.
    fn idle_work(&mut self, shape: BatchShape) -> impl Fn() -> Output + use<> {
        let spans = vec![self.filler(); if shape.step.prefills { 0 } else { shape.step.spans }];
        self.work(&Batch { spans }, shape)
    }

    fn sampled(&mut self) -> Handle {
        let outputs = self.parts.cache.capacity.sequences.max(MAX_CHECKED).next_power_of_two();
        self.sampled.get_or_insert_with(|| self.gpu.client.create_from_slice(&vec![0; 4 * outputs])).clone()
    }

    /// Queues a step's kernels.
    fn work(&mut self, batch: &Batch, shape: BatchShape) -> impl Fn() -> Output + use<> {
        let (parts, sampled) = (self.parts.clone(), self.sampled());
        let (buffer, is_unsampled) =
            (StepBuffer::on_every_card(&parts.cache, batch, shape), self.runs_ahead(batch));
        move || {
            let (tokens, mut step) = (buffer.tokens(&sampled), buffer.step(Rows::Last));
            if is_unsampled {
                step.leave_unsampled();
            }
            let (logits, mut states) = match shape.head {
                None => (parts.logits(tokens, &step, shape.outputs), None),
                Some(_) => parts.guess(tokens, &step),
            };
            let logits = buffer_of(logits);
            buffer.sample(&logits, parts.model.vocabulary(), &sampled);
            if shape.head.is_none() {
                states = parts.observe(|| buffer.next_tokens(&sampled), &step);
            }
            Output {
                buffer: buffer.clone(),
                logits,
                states: states.map(|states| (buffer_of(states.clone()), states.dims()[1])),
            }
        }
    }

    /// Whether the first of several cards need not wait for the last. No graph is of such a step.
    fn runs_ahead(&self, batch: &Batch) -> bool {
        self.parts.cache.device_map.is_split() && self.parts.head.is_none() && batch.is_within_prompts()
    }

    fn can_replay(&self, batch: &Batch) -> bool {
        !batch.has_embedded() && !self.runs_ahead(batch)
    }

    fn compile(&mut self, shape: BatchShape) -> Result<()> {
        // The store of experts would act on choices that were never made, and a scan has no tokens to walk through.
        let cache = &self.parts.cache;
        let needs_tokens = cache.device_map.offloads() || shape.step.prefills && cache.has_scanned_layer();
        // A rehearsal cannot tell several cards' kernels apart.
        if !needs_tokens && !cache.device_map.is_split() {
            let work = self.idle_work(shape);
            // A `forward` that reads a tensor back gets nonsense. Any other cause of a panic will show in the step.
            compile_ahead(&self.gpu.client, || drop(catch_unwind(AssertUnwindSafe(work))));
        }
        // However long the other ranks take.
        self.parts.most(0).map(drop)
    }

    fn record(&mut self, shape: BatchShape) -> Result<Option<Recorded>> {
        self.compile(shape)?;
        // Recording runs the step a few times, for no sequence, and so overwrites the sampled tokens.
        let sampled = self.sampled();
        let tokens = self.gpu.client.read_one(sampled.clone()).map_err(device_failure)?;
        let work = Box::new(self.idle_work(shape));
        let (devices, mut has_failed) = (&self.parts.cache.device_map, false);
        let attempt = || {
            let output = (!has_failed).then(|| guarded(|| Ok(work())))?;
            has_failed = output.is_err();
            // Outside the recording itself the other ranks would wait for this one's sums.
            if let (Err(error), Some(link), false) = (&output, devices.link(), Recording::is_under_way()) {
                link.team.alarm().raise(format!("rank {}: {error}", link.team.rank()));
            }
            output.ok()
        };
        let gpus = Vec::from_iter(devices.stages.iter().filter_map(|stage| stage.placement.gpu().cloned()));
        let recording = Recording::of(&gpus, attempt).and_then(|(graphs, output)| Some((graphs, output?)));
        let any_has_failed = self.parts.on_any_rank(recording.is_none())?;
        let Some((graphs, output)) = recording.filter(|_| !any_has_failed) else { return Ok(None) };
        let recorded = Recorded { graphs, output, work };
        let was_repeatable = devices.set_repeatable(true);
        let is_right = self.replays_rightly(&recorded, shape);
        devices.set_repeatable(was_repeatable);
        self.misreplays = self.parts.on_any_rank(!is_right?)?;
        if self.misreplays {
            if !ranks::is_follower() {
                log::warn!(
                    "a replayed graph gave other logits than the same step run eagerly, so steps now run eagerly, and \
                     decode more slowly\n  some drivers have this fault: try a newer one"
                );
            }
            return Ok(None);
        }
        self.gpu.client.write(&sampled, tokens);
        Ok(Some(recorded))
    }

    /// On other tokens than it was recorded with, so that nothing left over from then can pass.
    fn replays_rightly(&self, recorded: &Recorded, shape: BatchShape) -> Result<bool> {
        let vocabulary = self.parts.model.vocabulary();
        let tokens = vec![Token::Known(vocabulary as u32 / 2); if shape.step.prefills { 2 } else { 1 }];
        let spans =
            vec![Span { tokens, ..self.filler() }; if shape.step.prefills { 1 } else { shape.step.spans }];
        let first_row = |output: Output| -> Result<Vec<f32>> {
            let bytes =
                self.gpu.client.read_one(words(output.logits, 0..vocabulary)).map_err(device_failure)?;
            Ok(bytemuck::pod_collect_to_vec(&bytes))
        };
        let got = first_row(recorded.replay(&Batch { spans }, &self.parts)?)?;
        let want = first_row((recorded.work)())?;
        // A model's own operations may sum in any order.
        let largest =
            want.iter().filter(|logit| logit.is_finite()).fold(0f32, |most, logit| most.max(logit.abs()));
        Ok(got.iter().zip(want).all(|(got, want)| !want.is_finite() || (got - want).abs() <= 0.02 * largest))
    }

    fn reserved(&self) -> u64 {
        self.parts.placement.device.memory_pool_usage().map_or(0, |usage| usage.bytes_reserved)
    }

    /// Tokens, logits and states.
    fn read(&self, wanted: [Option<Handle>; 3]) -> Pending {
        let is_read = wanted.each_ref().map(Option::is_some);
        // The copy is queued here, ahead of the next step, which writes the same buffers.
        let read = self.reader.read_async(wanted.into_iter().flatten().collect());
        Box::new(move || {
            let buffers = cubecl::future::block_on(read).map_err(device_failure)?;
            let mut buffers = buffers.iter().map(|bytes| bytemuck::pod_collect_to_vec::<u8, u32>(bytes));
            let [tokens, logits, states] =
                is_read.map(|is_read| if is_read { buffers.next().unwrap_or_default() } else { Vec::new() });
            Ok(Outcome {
                tokens: tokens.into_iter().map(|token| (token != NON_FINITE).then_some(token)).collect(),
                logits: bytemuck::cast_vec(logits),
                states: bytemuck::cast_vec(states),
            })
        })
    }

    fn run(&mut self, batch: &Batch) -> Result<Output> {
        self.latest = None;
        let graphs = self.graphs.as_ref().filter(|_| self.can_replay(batch));
        let output = match graphs.and_then(|graphs| graphs.get(batch)) {
            Some(recorded) => recorded.replay(batch, &self.parts)?,
            None => self.work(batch, BatchShape::of(batch))(),
        };
        Ok(self.latest.insert(output).clone())
    }
}

impl Recorded {
    fn replay(&self, batch: &Batch, parts: &Parts) -> Result<Output> {
        let devices = &parts.cache.device_map;
        self.output.buffer.write(batch);
        // SAFETY: `work` keeps the weights and the step's buffers alive, and this is dropped before the cache is
        // renewed. This one thread queues every write, replay and read in order.
        let replay = || unsafe { self.graphs.replay() };
        let replayed = match devices.link() {
            Some(link) => link.team.together(replay)?,
            None => replay(),
        };
        // Any card that has begun would wait for the one that has not.
        let failure = |cause| {
            devices.alarm().map_or(device_failure(&cause), |alarm| alarm.raise(device_failure(&cause)).into())
        };
        replayed.map_err(failure).map(|()| self.output.clone())
    }
}

impl Executor for OnCard {
    fn prepare(&mut self, batch: &Batch) -> Result<bool> {
        let can_replay = self.can_replay(batch);
        let Some(graphs) = self.graphs.as_mut().filter(|_| can_replay) else { return Ok(true) };
        let bucket = graphs.bucket(batch);
        let is_new = graphs.is_new(bucket);
        if !graphs.is_due(bucket) {
            if is_new {
                self.compile(BatchShape::of(batch))?;
            }
            return Ok(true);
        }
        let before = self.reserved();
        let recorded = self.record(bucket)?;
        let bytes = self.parts.most(self.reserved().saturating_sub(before))?;
        log::debug!("recording {bucket:?} took {bytes} bytes, and succeeded: {}", recorded.is_some());
        match (recorded, &mut self.graphs) {
            (Some(recorded), Some(graphs)) => {
                graphs.insert(bucket, recorded, bytes);
                return Ok(true);
            }
            (None, Some(graphs)) if bucket.step.prefills && !self.misreplays => graphs.room = None,
            _ => self.graphs = None,
        }
        // A failed recording can leave every buffer that it wrote unreadable.
        self.forget();
        self.parts.cache.renew();
        Ok(false)
    }

    fn start(&mut self, batch: &Batch, rows: Range<usize>) -> Result<Pending> {
        let Output { logits, states, .. } = self.run(batch)?;
        let (outputs, vocabulary) = (batch.outputs(), self.parts.model.vocabulary());
        let wanted = [
            Some(words(self.sampled(), 0..outputs)),
            (!rows.is_empty()).then(|| words(logits, rows.start * vocabulary..rows.end * vocabulary)),
            states
                .filter(|_| batch.spans.len() < MAX_CHECKED)
                .map(|(states, width)| words(states, 0..outputs * width)),
        ];
        Ok(self.read(wanted))
    }

    fn resample(&mut self, batch: &Batch, edits: &[(usize, Edits)]) -> Pending {
        let (sampled, vocabulary) = (self.sampled(), self.parts.model.vocabulary());
        let Output { buffer, logits, .. } = self.latest.as_ref().expect("a step has been started");
        buffer.edit(logits, vocabulary, edits);
        buffer.sample(logits, vocabulary, &sampled);
        self.read([Some(words(sampled, 0..batch.outputs())), None, None])
    }

    fn shortlists(
        &mut self,
        batch: &Batch,
        apart: &[Vec<u32>],
        count: usize,
    ) -> Result<Pending<Vec<Shortlist>>> {
        if count > LONGEST_SHORTLIST {
            let (pending, apart) = (self.start(batch, 0..apart.len())?, apart.to_vec());
            return Ok(Box::new(move || Ok(portfire_cpu::shortlists(&mut pending()?.logits, &apart, count))));
        }
        let (Output { logits, .. }, vocabulary) = (self.run(batch)?, self.parts.model.vocabulary());
        let pending = shortlists_on_card((&self.gpu, self.reader), &logits, vocabulary, apart, count);
        Ok(Box::new(|| pending().map_err(device_failure)))
    }

    fn expect_repeats(&mut self) {
        self.graphs.iter_mut().for_each(|graphs| graphs.patience = 0);
    }

    fn forget(&mut self) {
        self.graphs.iter_mut().for_each(Graphs::clear);
        (self.sampled, self.latest) = (None, None);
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

fn words(buffer: Handle, range: Range<usize>) -> Handle {
    let [start, end] = [range.start, range.end].map(|count| (count * size_of::<u32>()) as u64);
    let after = buffer.size_in_used() - end;
    buffer.offset_end(after).offset_start(start)
}

//! The run loop: plan a step, start it, and collect the step before.

use std::collections::{HashMap, VecDeque};

use portfire_nn::{ExpertCounts, Rows};
use portfire_sched::{Batch, Census, Embedded, HostSampler, Id, Limits, Request, Sampled, Scheduler, Span};

use crate::error::{device_failure, guarded};
use crate::executor::{Executor, Pending};
use crate::{Error, Result};

/// What a step gave one sequence.
pub struct Stepped {
    pub id: Id,
    /// Tokens of its prompt that were in the cache.
    pub reused: usize,
    /// After an error it must be finished. The others go on.
    pub sampled: Result<Sampled>,
}

/// A model, and the sequences that it is running.
pub struct Runner {
    pub(crate) scheduler: Scheduler,
    pub(crate) executor: Box<dyn Executor>,
    limits: Limits,
    /// For the sequences whose logits the host needs.
    host_samplers: HashMap<Id, HostSampler>,
    /// Oldest first.
    started: VecDeque<(Batch, Pending)>,
    /// The sequences of the step that is being started or collected.
    in_hand: Vec<Id>,
}

impl Runner {
    pub(crate) fn new(executor: Box<dyn Executor>) -> Self {
        let limits = executor.parts().cache.limits();
        let (host_samplers, started, in_hand) = Default::default();
        Self { scheduler: Scheduler::new(limits), executor, limits, host_samplers, started, in_hand }
    }

    /// The prompt must be checked already, and fit the context with all but one of its `max_tokens`.
    pub fn submit(&mut self, request: Request, host_sampler: HostSampler) -> Id {
        let id = self.scheduler.submit(request, !host_sampler.processors.is_empty());
        self.host_samplers.extend(host_sampler.needs_logits().then_some((id, host_sampler)));
        id
    }

    pub fn finish(&mut self, id: Id) {
        self.scheduler.finish(id);
        self.host_samplers.remove(&id);
    }

    /// The tokens of the next step to end. Where the device allows, the step after it is already queued, so
    /// that the device never waits for the host. A step that fails is an error for its own sequences, and the
    /// others prefill again. An error here means that the device is lost.
    pub fn step(&mut self) -> Result<Vec<Stepped>> {
        guarded(|| self.advance()).or_else(|error| {
            self.recover().map_err(|_| error.clone())?;
            let failed = self.in_hand.iter().filter(|&&id| self.scheduler.request(id).is_some());
            Ok(failed.map(|&id| Stepped { id, reused: 0, sampled: Err(error.clone()) }).collect())
        })
    }

    fn advance(&mut self) -> Result<Vec<Stepped>> {
        let depth = if self.executor.looks_ahead() { 2 } else { 1 };
        while self.started.len() < depth
            && let Some(batch) = self.scheduler.plan()
        {
            self.take_in_hand(&batch);
            if !self.executor.prepare(&batch)? {
                self.forget_cache();
                continue;
            }
            let is_on_host = |span: &Span| {
                span.samples > 0 && span.sequence.is_some_and(|id| self.host_samplers.contains_key(&id))
            };
            let pending = self.executor.start(&batch, batch.spans.iter().any(is_on_host))?;
            self.started.push_back((batch, pending));
        }
        self.started.pop_front().map_or(Ok(Vec::new()), |(batch, pending)| self.collect(&batch, pending))
    }

    fn take_in_hand(&mut self, batch: &Batch) {
        self.in_hand = batch.spans.iter().filter_map(|span| span.sequence).collect();
    }

    fn collect(&mut self, batch: &Batch, pending: Pending) -> Result<Vec<Stepped>> {
        self.take_in_hand(batch);
        let (outcome, vocabulary) = (pending()?, self.executor.parts().model.vocabulary());
        let mut stepped = Vec::new();
        for (row, span) in batch.spans.iter().enumerate().filter(|(_, span)| span.samples > 0) {
            let Some((id, reused)) = span.sequence.and_then(|id| Some((id, self.scheduler.reused(id)?)))
            else {
                continue;
            };
            let sampled = match (outcome.tokens[row], self.host_samplers.get_mut(&id)) {
                (None, _) => Err(Error::NonFinite),
                (Some(token), None) => Ok(Sampled { token, ..Sampled::default() }),
                (Some(token), Some(host_sampler)) => {
                    let logits = &outcome.logits[row * vocabulary..][..vocabulary];
                    host_sampler.sample(logits, token, span.sampling, span.end()).map_err(Error::Input)
                }
            };
            sampled.iter().for_each(|sampled| self.scheduler.commit(id, &[sampled.token]));
            stepped.push(Stepped { id, reused, sampled });
        }
        let is_non_finite = |stepped: &Stepped| matches!(stepped.sampled, Err(Error::NonFinite));
        let mut may_go_on = false;
        for Stepped { id, .. } in stepped.iter().filter(|stepped| is_non_finite(stepped)) {
            let request = self.scheduler.request(*id).cloned();
            may_go_on |= request.is_some_and(|request| self.fit_ranges(&request.prompt, &request.embedded));
        }
        stepped.retain(|stepped| !(may_go_on && is_non_finite(stepped)));
        Ok(stepped)
    }

    /// For `tokens` whose logits were not finite: fits the cache's ranges to them, and says whether that changed any,
    /// so that they are worth another try. Every sequence then prefills again.
    pub(crate) fn fit_ranges(&mut self, tokens: &[u32], embedded: &[Embedded]) -> bool {
        self.forget_cache();
        let (parts, spans) = (
            self.executor.parts(),
            Span::chunks(tokens, self.limits.rows, self.limits.is_long(tokens.len())),
        );
        let run = |span: Span| {
            drop(parts.logits_of(&Batch { spans: vec![span.with_embedded(embedded)] }, Rows::Last))
        };
        let has_changed = parts.cache.fit_ranges(|| spans.for_each(run));
        if has_changed {
            log::info!("this model's keys or values pass f16's range, so they are scaled");
            self.executor.forget();
        }
        has_changed
    }

    pub(crate) fn forget_cache(&mut self) {
        // What they sampled is sampled again, and a failure of theirs would come again too.
        for (_, pending) in self.started.drain(..) {
            let _ = guarded(pending);
        }
        self.scheduler.forget_cache();
    }

    fn recover(&mut self) -> Result<()> {
        self.forget_cache();
        self.executor.recover()
    }

    /// Waits out a step that ran ahead of sequences that have now finished. An error means that the device is lost.
    pub fn settle(&mut self) -> Result<()> {
        let settled = guarded(|| self.started.drain(..).try_for_each(|(_, pending)| pending().map(drop)));
        settled.or_else(|error| self.recover().map_err(|_| error))
    }

    /// Since the model was loaded.
    pub fn expert_counts(&self) -> Result<ExpertCounts> {
        guarded(|| self.executor.parts().cache.device_map.expert_counts().map_err(device_failure))
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn census(&self) -> Census {
        self.scheduler.census()
    }
}

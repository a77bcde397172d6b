//! The run loop: plan a step, start it, and collect the step before.

use std::collections::{HashMap, VecDeque};

use portfire_nn::ExpertCounts;
use portfire_sched::{Batch, Census, Drawn, Id, Limits, Sampling, Scheduler, Span, Watch};

use crate::error::{device_failure, guarded};
use crate::executor::{Executor, Pending};
use crate::{Error, Result};

/// What a step gave one sequence.
pub struct Stepped {
    pub id: Id,
    /// Tokens of its prompt that were in the cache.
    pub reused: usize,
    /// After an error it must be finished. The others go on.
    pub drawn: Result<Drawn>,
}

/// Every user of a model goes through this one loop: the library, `chat` and the server.
pub struct Runner {
    pub(crate) scheduler: Scheduler,
    pub(crate) executor: Box<dyn Executor>,
    limits: Limits,
    /// For the sequences whose logits the host needs.
    watches: HashMap<Id, Watch>,
    /// Oldest first.
    started: VecDeque<(Batch, Pending)>,
}

impl Runner {
    pub(crate) fn new(executor: Box<dyn Executor>, limits: Limits) -> Self {
        let (watches, started) = Default::default();
        Self { scheduler: Scheduler::new(limits), executor, limits, watches, started }
    }

    /// The prompt must be checked already, and fit the context with all but one of its `max_tokens`.
    pub fn submit(&mut self, prompt: &[u32], max_tokens: usize, sampling: Sampling, watch: Watch) -> Id {
        let id = self.scheduler.submit(prompt, max_tokens, sampling, !watch.steers.is_empty());
        self.watches.extend(watch.needs_logits().then_some((id, watch)));
        id
    }

    pub fn finish(&mut self, id: Id) {
        self.scheduler.finish(id);
        self.watches.remove(&id);
    }

    /// The tokens of the next step to end. Where the device allows, the step after it is already queued, so
    /// that the device never waits for the host.
    pub fn step(&mut self) -> Result<Vec<Stepped>> {
        guarded(|| {
            let depth = if self.executor.looks_ahead() { 2 } else { 1 };
            while self.started.len() < depth
                && let Some(batch) = self.scheduler.plan()
            {
                let is_watched =
                    |span: &Span| span.draws_for.is_some_and(|id| self.watches.contains_key(&id));
                let pending = self.executor.start(&batch, batch.spans.iter().any(is_watched))?;
                self.started.push_back((batch, pending));
            }
            self.started.pop_front().map_or(Ok(Vec::new()), |(batch, pending)| self.collect(&batch, pending))
        })
    }

    fn collect(&mut self, batch: &Batch, pending: Pending) -> Result<Vec<Stepped>> {
        let (outcome, vocabulary) = (pending()?, self.executor.parts().model.vocabulary());
        let mut stepped = Vec::new();
        for (row, span) in batch.spans.iter().enumerate() {
            let Some((id, reused)) = span.draws_for.and_then(|id| Some((id, self.scheduler.reused(id)?)))
            else {
                continue;
            };
            let drawn = match (outcome.tokens[row], self.watches.get_mut(&id)) {
                (None, _) => Err(Error::NonFinite),
                (Some(token), None) => Ok(Drawn { token, ..Drawn::default() }),
                (Some(token), Some(watch)) => {
                    let logits = &outcome.logits[row * vocabulary..][..vocabulary];
                    watch.draw(logits, token, span.sampling, span.end()).map_err(Error::Input)
                }
            };
            drawn.iter().for_each(|drawn| self.scheduler.accept(id, drawn.token));
            stepped.push(Stepped { id, reused, drawn });
        }
        // Its keys and values would spoil whichever sequence got its pages next.
        if stepped.iter().any(|stepped| matches!(stepped.drawn, Err(Error::NonFinite))) {
            self.settle()?;
            self.scheduler.forget_cache();
            self.executor.parts().cache.clear();
        }
        Ok(stepped)
    }

    /// Waits out a step that ran ahead of sequences that have now finished.
    pub fn settle(&mut self) -> Result<()> {
        guarded(|| self.started.drain(..).try_for_each(|(_, pending)| pending().map(drop)))
    }

    /// Forgets every sequence, and whatever a failed step left in the cache.
    pub fn reset(&mut self) -> Result<()> {
        // The failure that led here is the one to report.
        let _ = self.settle();
        (self.scheduler, self.watches) = (Scheduler::new(self.limits), HashMap::new());
        guarded(|| {
            self.executor.parts().cache.clear();
            Ok(())
        })
    }

    /// Since the model was loaded.
    pub fn expert_counts(&self) -> Result<ExpertCounts> {
        guarded(|| self.executor.parts().cache.spread.expert_counts().map_err(device_failure))
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn census(&self) -> Census {
        self.scheduler.census()
    }
}

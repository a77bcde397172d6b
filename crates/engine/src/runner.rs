//! The run loop: plan a step, start it, and collect the step before.

use std::collections::VecDeque;

use portfire_sched::{Id, Limits, Scheduler, most_likely};

use crate::executor::{Executor, Pending};
use crate::{Error, LogProb, Result};

/// A token for a sequence.
pub struct Drawn {
    pub id: Id,
    pub token: u32,
    pub logprobs: Vec<LogProb>,
}

pub struct Runner {
    pub scheduler: Scheduler,
    pub executor: Box<dyn Executor>,
    limits: Limits,
    /// Oldest first, each with the sequence that each of its spans draws for.
    started: VecDeque<(Vec<Option<Id>>, Pending)>,
}

impl Runner {
    pub fn new(executor: Box<dyn Executor>, limits: Limits) -> Self {
        Self { scheduler: Scheduler::new(limits), executor, limits, started: VecDeque::new() }
    }

    /// The tokens of the next step to end, each with its `logprobs` most likely alternatives. Where the
    /// device allows, the step after it is already queued, so that the device never waits for the host.
    pub fn step(&mut self, logprobs: usize) -> Result<Vec<Drawn>> {
        let depth = if self.executor.looks_ahead() { 2 } else { 1 };
        while self.started.len() < depth
            && let Some(batch) = self.scheduler.plan()
        {
            let ids = batch.spans.iter().map(|span| span.draws_for).collect();
            self.started.push_back((ids, self.executor.start(&batch, logprobs > 0)?));
        }
        let Some((ids, pending)) = self.started.pop_front() else { return Ok(Vec::new()) };
        let outcome = pending()?;
        let vocabulary = self.executor.parts().model.vocabulary();
        let mut drawn = Vec::new();
        for (span, id) in ids.into_iter().enumerate() {
            let Some(id) = id.filter(|&id| self.scheduler.is_running(id)) else { continue };
            let token = outcome.tokens[span].ok_or(Error::NonFinite)?;
            self.scheduler.accept(id, token);
            let best = (logprobs > 0)
                .then(|| most_likely(&outcome.logits[span * vocabulary..][..vocabulary], logprobs));
            let logprobs =
                best.into_iter().flatten().map(|(token, logprob)| LogProb { token, logprob }).collect();
            drawn.push(Drawn { id, token, logprobs });
        }
        Ok(drawn)
    }

    /// Waits out a step that ran ahead of sequences that have now finished.
    pub fn settle(&mut self) -> Result<()> {
        self.started.drain(..).try_for_each(|(_, pending)| pending().map(drop))
    }

    /// Forgets every sequence, and whatever a failed step left in the cache.
    pub fn reset(&mut self) {
        // The failure that led here is the one to report.
        let _ = self.settle();
        self.scheduler = Scheduler::new(self.limits);
        self.executor.parts().cache.clear();
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }
}

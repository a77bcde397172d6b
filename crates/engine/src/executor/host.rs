//! Steps whose tokens the host samples: on the CPU, on several devices, and with plain kernels anywhere.

use portfire_nn::Rows;
use portfire_sched::Batch;

use super::{Executor, Outcome, Parts, Pending};
use crate::Result;
use crate::error::read;

pub struct OnHost(pub Parts);

impl Executor for OnHost {
    fn start(&mut self, batch: &Batch, _wants_logits: bool) -> Result<Pending> {
        let parts = &self.0;
        let logits = read(parts.logits_of(batch, Rows::Last))?;
        let rows = logits.chunks(parts.model.vocabulary());
        let tokens =
            batch.spans.iter().zip(rows).map(|(span, row)| span.sampling.sample(row, span.end())).collect();
        Ok(Box::new(|| Ok(Outcome { tokens, logits })))
    }

    fn looks_ahead(&self) -> bool {
        false
    }

    fn has_hardware_graph(&self) -> bool {
        false
    }

    fn parts(&self) -> &Parts {
        &self.0
    }
}

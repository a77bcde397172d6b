//! Steps whose tokens the host draws: on the CPU, and with plain kernels anywhere.

use burn::tensor::Tensor;
use portfire_nn::Rows;
use portfire_sched::Batch;

use super::{Executor, Outcome, Parts, Pending};
use crate::Result;
use crate::error::device_failure;

pub struct OnHost(pub Parts);

impl Executor for OnHost {
    fn start(&mut self, batch: &Batch, _wants_logits: bool) -> Result<Pending> {
        let parts = &self.0;
        let (tokens, step) = parts.cache.step(batch, Rows::Last, &parts.placement.device);
        let logits =
            parts.logits(tokens, &step, batch.spans.len()).try_into_data().map_err(device_failure)?;
        let logits: Vec<f32> = logits.convert::<f32>().try_into_vec().map_err(device_failure)?;
        let rows = logits.chunks(parts.model.vocabulary());
        let tokens =
            batch.spans.iter().zip(rows).map(|(span, row)| span.sampling.draw(row, span.end())).collect();
        Ok(Box::new(|| Ok(Outcome { tokens, logits })))
    }

    fn score(&mut self, batch: &Batch) -> Tensor<2> {
        let (tokens, step) = self.0.cache.step(batch, Rows::All, &self.0.placement.device);
        self.0.logits(tokens, &step, batch.rows())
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

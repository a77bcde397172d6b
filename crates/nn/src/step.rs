//! What a model needs to know of its tokens beyond their ids.

use std::rc::Rc;

use burn::tensor::{DType, Int, Tensor, TensorData};
use portfire_sched::{Batch, Embedded, Token};

use crate::{Cache, Embedding, Placement};

/// Which rows of a step get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// The last of each sequence.
    Last,
    All,
}

/// Some sequences, each with any number of new tokens. Prefill, decode and a mix of the two differ in
/// nothing else.
pub struct Step {
    /// For operations that the host runs. A recorded graph must not depend on it.
    pub(crate) batch: Rc<Batch>,
    pub(crate) cache: Rc<Cache>,
    /// Whether each row is a sequence of its own.
    pub(crate) is_decode: bool,
    pub(crate) positions: Tensor<1, Int>,
    /// `None` where every row is sampled.
    pub(crate) sampled: Option<Tensor<1, Int>>,
    /// For each of the model's devices that runs the fused kernels on a card.
    #[cfg(feature = "gpu")]
    pub(crate) tables: Vec<Option<portfire_kernels::Batch>>,
}

impl Step {
    /// Each token's position in its sequence.
    pub fn positions(&self) -> Tensor<1, Int> {
        self.positions.clone()
    }

    /// The embeddings of `tokens`, with the rows that a prompt gave in place of some.
    pub fn embed(&self, table: &Embedding, tokens: Tensor<1, Int>) -> Tensor<2> {
        let x = table.forward(tokens);
        if !self.batch.has_embedded() {
            return x;
        }
        let ([rows, width], device) = (x.dims(), x.device());
        let (mut sources, mut given, mut first) = (Vec::from_iter(0..rows as i32), Vec::new(), 0);
        for span in &self.batch.spans {
            for Embedded { position, row } in &span.embedded {
                sources[first + position - span.start] = (rows + given.len() / width) as i32;
                given.extend_from_slice(row);
            }
            first += span.tokens.len();
        }
        let shape = [given.len() / width, width];
        let all = Tensor::cat(vec![x, Tensor::from_data(TensorData::new(given, shape), &device)], 0);
        all.select(0, Tensor::<1, Int>::from_data(TensorData::new(sources, [rows]), (&device, DType::I32)))
    }

    /// In a graph, the last of them may belong to no sequence.
    pub(crate) fn rows(&self) -> usize {
        self.positions.dims()[0]
    }

    /// The sequences, as the kernels on one of the model's devices read them.
    #[cfg(feature = "gpu")]
    pub(crate) fn table(&self, site: usize) -> &portfire_kernels::Batch {
        self.tables[site].as_ref().expect("the step is on the cache's device")
    }

    /// The rows of `x` that need logits.
    pub fn sampled_rows(&self, x: Tensor<2>) -> Tensor<2> {
        let x = self.cache.spread.home(None).receive(x);
        match &self.sampled {
            Some(rows) => x.select(0, rows.clone()),
            None => x,
        }
    }
}

impl Cache {
    /// The tokens and the step for `batch`, whose tokens must all be known.
    pub fn inputs(self: &Rc<Self>, batch: &Batch, rows: Rows) -> (Tensor<1, Int>, Step) {
        let mut sites = self.spread.sites.iter().map(|site| self.inputs_on(&site.placement, batch, rows));
        let (tokens, step) = sites.next().expect("a model has a device");
        #[cfg(feature = "gpu")]
        let step = Step {
            tables: step.tables.into_iter().chain(sites.flat_map(|(_, other)| other.tables)).collect(),
            ..step
        };
        (tokens, step)
    }

    fn inputs_on(
        self: &Rc<Self>,
        placement: &Placement,
        batch: &Batch,
        rows: Rows,
    ) -> (Tensor<1, Int>, Step) {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = placement.gpu() {
            let buffer = crate::StepBuffer::new(placement, gpu, self, batch);
            return (buffer.known_tokens(), buffer.step(rows));
        }
        let device = &placement.device;
        let ints = |values: Vec<i32>| {
            let shape = [values.len()];
            Tensor::from_data(TensorData::new(values, shape), (device, DType::I32))
        };
        let step = Step {
            batch: Rc::new(batch.clone()),
            cache: self.clone(),
            is_decode: batch.is_decode(),
            positions: ints(positions(batch)),
            sampled: (rows == Rows::Last && !batch.is_decode()).then(|| ints(last_rows(batch))),
            #[cfg(feature = "gpu")]
            tables: vec![None],
        };
        (ints(ids(batch)), step)
    }
}

/// `-1 - i` stands for what the step before draws for its span `i`.
pub(crate) fn ids(batch: &Batch) -> Vec<i32> {
    let id = |token: &Token| match *token {
        Token::Known(id) => id as i32,
        Token::Drawn(span) => -1 - span as i32,
    };
    batch.spans.iter().flat_map(|span| &span.tokens).map(id).collect()
}

pub(crate) fn positions(batch: &Batch) -> Vec<i32> {
    batch.spans.iter().flat_map(|span| span.start as i32..span.end() as i32).collect()
}

pub(crate) fn last_rows(batch: &Batch) -> Vec<i32> {
    let advance = |row: &mut i32, tokens: usize| {
        *row += tokens as i32;
        Some(*row)
    };
    batch.spans.iter().map(|span| span.tokens.len()).scan(-1, advance).collect()
}

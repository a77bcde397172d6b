//! Decoding for encoder-decoders of text, as `transformers` does it. No tensor appears here.

mod pages;
mod queue;
mod rules;
mod search;
mod split;
#[cfg(test)]
mod tests;

use portfire_core::Shortlist;
use portfire_sched::Batch;

pub use queue::{Job, run};
pub use rules::{EarlyStopping, GenerationConfig, Rules};
pub use search::{Choice, Decoding, Hypothesis};
pub use split::{fitting_parts, sentences};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model's generation config.
    #[error("{0}")]
    Model(String),
    #[error(
        "the cache has no room for {0} beams of so long a text\n  use fewer beams, or a lower --max-tokens"
    )]
    Full(usize),
    #[error("the model's outputs are not finite")]
    NonFinite,
}

/// What a model was loaded with.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// That may be under way together, each with beams of its own.
    pub steps: usize,
    /// Beams in a step.
    pub rows: usize,
    /// The decoder's.
    pub pages: usize,
    pub source_pages: usize,
    /// In a step of the encoder.
    pub source_tokens: usize,
}

/// Waits for a step that has been started.
pub type Pending<E> = Box<dyn FnOnce() -> Result<Vec<Shortlist>, E>>;

/// The encoder and the decoder, on some device. It does its work in the order that it was given.
pub trait Network {
    type Error: From<Error>;

    fn room(&self) -> Room;

    /// Encodes each span, for those that name the same source.
    fn encode(&mut self, batch: &Batch) -> Result<(), Self::Error>;

    /// Each span has one token, and a list of those to set `apart` from the `count` best.
    fn start(
        &mut self,
        batch: &Batch,
        apart: &[Vec<u32>],
        count: usize,
    ) -> Result<Pending<Self::Error>, Self::Error>;
}

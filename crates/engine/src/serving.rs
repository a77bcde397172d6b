//! Models taken apart for a server: what may go to other threads, and what stays with the device.

use std::ops::ControlFlow;

use portfire_sched::{Batch, Span};
use portfire_text::{ChatTemplate, Defaults, Tokenizer};

use crate::error::guarded;
use crate::registry::{self, Builder};
pub use crate::runner::{Runner, Stepped};
use crate::{Embedder, Engine, Result, Transcriber, fetch, progress};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Embedder,
    Transcriber,
    Generator,
}

pub fn kind(model: &str) -> Result<Kind> {
    Ok(match registry::builder(fetch::any(model)?.config())? {
        Builder::Decoder(_) => Kind::Generator,
        Builder::Encoder(_) => Kind::Embedder,
        Builder::Speech(_) => Kind::Transcriber,
    })
}

pub struct Parts {
    pub runner: Runner,
    /// Or why there is none.
    pub tokenizer: std::result::Result<Tokenizer, String>,
    pub template: Option<ChatTemplate>,
    pub defaults: Defaults,
    pub context: usize,
    pub vocabulary: usize,
}

pub fn take_apart(engine: Engine) -> Result<Parts> {
    let Engine { mut runner, tokenizer, template, defaults, context, vocabulary, .. } = engine;
    if runner.executor.looks_ahead() {
        guarded(|| warm_up(&mut runner, context))?;
    }
    Ok(Parts { runner, tokenizer, template, defaults, context, vocabulary })
}

/// Runs a step of each size, so that no kernel compiles and no graph is recorded while clients wait.
fn warm_up(runner: &mut Runner, context: usize) -> Result<()> {
    let _waiting = progress::waiting("compiling kernels");
    let (limits, executor) = (runner.limits(), &mut runner.executor);
    executor.expect_repeats();
    let powers =
        |most: usize| (1..=most).filter(move |&size| size <= 4 || size.is_power_of_two() || size == most);
    let longest = limits.rows.min(context);
    let lengths = (2..=longest)
        .filter(|&size| size <= 4 || size.is_power_of_two() || size % 64 == 0 || size == longest);
    let decodes = powers(limits.sequences).map(|sequences| (sequences, 1));
    // Short steps gain the most from a graph, so they get theirs first.
    let counts = [1, 2, limits.sequences].map(|count| count.min(limits.sequences));
    let others =
        lengths.flat_map(|rows| counts.map(|sequences| (sequences, (rows + 1).saturating_sub(sequences))));
    for (sequences, tokens) in decodes.chain(others.filter(|&(_, tokens)| tokens > 1)) {
        let mut spans = vec![Span::filler(limits.pages as u32); sequences];
        spans[0] = Span::alone(0, &vec![0; tokens]);
        let batch = Batch { spans };
        executor.prepare(&batch)?;
        executor.start(&batch, false)?()?;
    }
    Ok(())
}

/// Turns a text, with its number for errors, into the tokens for [`embed`].
pub fn text_reader(embedder: &Embedder) -> impl Fn(&str, usize) -> Result<Vec<u32>> + Send + Sync + use<> {
    let reader = embedder.reader.clone();
    move |text, number| reader.encode(text, number)
}

pub fn embed(embedder: &mut Embedder, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
    embedder.embed_tokens(texts, &mut || ControlFlow::Continue(()))
}

/// After [`embed`] has failed on its device. An error means that the device is lost.
pub fn recover_embedder(embedder: &Embedder) -> Result<()> {
    embedder.recover()
}

/// The same, after a transcription.
pub fn recover_transcriber(transcriber: &mut Transcriber) -> Result<()> {
    transcriber.network.recover()
}

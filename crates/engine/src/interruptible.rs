//! The library's long calls, for a caller that may give up on them. What it then gets is only a part.

use std::ops::ControlFlow;

use portfire_audio::{Audio, Transcript};
use portfire_speech::TranscribeSettings;

use crate::{Completion, Embedder, Engine, Heard, Result, Settings, Transcriber};

/// `on_text` gets the new text of all the prompts together.
pub fn generate(
    engine: &mut Engine,
    prompts: &[impl AsRef<[u32]>],
    settings: &Settings,
    mut on_text: impl FnMut(&str) -> ControlFlow<()>,
) -> Result<Vec<Completion>> {
    engine.run(&prompts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), settings, &mut on_text)
}

pub fn transcribe(
    transcriber: &mut Transcriber,
    audio: Audio,
    settings: &TranscribeSettings,
    mut goes_on: impl FnMut() -> ControlFlow<()>,
) -> Result<Transcript> {
    let (mut transcript, mut failure) = (Transcript::default(), None);
    transcriber.stream(vec![audio], settings, |_, heard| {
        match heard {
            Heard::Segment(segment) => transcript.push(segment),
            Heard::End(language) => transcript.language = language,
            Heard::Failure(error) => failure = Some(error),
            Heard::Progress(..) | Heard::Nothing => {}
        }
        goes_on()
    })?;
    failure.map_or(Ok(transcript), Err)
}

pub fn embed(
    embedder: &mut Embedder,
    texts: &[impl AsRef<str>],
    mut goes_on: impl FnMut() -> ControlFlow<()>,
) -> Result<Vec<Vec<f32>>> {
    let texts = texts.iter().zip(1..).take_while(|_| goes_on().is_continue());
    let texts = texts.map(|(text, number)| embedder.reader.encode(text.as_ref(), number));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    embedder.embed_tokens(&texts, &mut goes_on)
}

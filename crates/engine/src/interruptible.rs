//! The library's long calls, for a caller that may give up on them. What it then gets is only a part.

use std::ops::ControlFlow;

use portfire_audio::{Audio, Transcript};
use portfire_speech::TranscribeSettings;
use portfire_text::Message;

pub use crate::replies::Replies;
use crate::{Embedder, Engine, Heard, Result, Settings, Transcriber};

pub fn generate(engine: &Engine, prompts: &[impl AsRef<[u32]>], settings: &Settings) -> Result<Replies> {
    engine.start(prompts, settings)
}

pub fn chat(engine: &Engine, messages: &[Message], settings: &Settings) -> Result<Replies> {
    engine.start_chat(settings.conversation(messages)?, settings)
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

//! Speech to text.

pub mod bench;
#[cfg(feature = "gpu")]
mod card;
mod network;

use std::ops::ControlFlow;

use portfire_audio::{Audio, Segment, Transcript};
use portfire_speech::{Event, Rules, TranscribeSettings};

use crate::error::guarded;
use crate::load::Loader;
use crate::{Error, Options, Result};
use network::OnDevice;

/// A Whisper model on a device. It stays on the thread that loaded it.
pub struct Transcriber {
    pub(crate) network: OnDevice,
    rules: Rules,
}

/// What [`Transcriber::stream`] tells of a recording.
#[derive(Debug)]
#[non_exhaustive]
pub enum Heard {
    /// The next phrase or sentence.
    Segment(Segment),
    /// Seconds that are done, and the recording's length if it is known.
    Progress(f64, Option<f64>),
    /// Nothing new: only a chance to break off.
    Nothing,
    /// The last event, with the code of the language.
    End(Option<String>),
    /// The last event of a recording that could not be read to its end.
    Failure(Error),
}

impl Transcriber {
    /// Loads a hub name or a folder.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        guarded(|| {
            let loader = Loader::open(model, options, crate::registry::speech)?;
            let measured = OnDevice::measure(&loader, options)?;
            let rules = Rules::load(&loader.checkpoint, measured.dimensions.vocabulary)?;
            Ok(Self { network: OnDevice::load(loader, measured, options)?, rules })
        })
    }

    /// What runs the model, with its number: `cpu`, `hip:1`.
    pub fn device(&self) -> String {
        self.network.card.to_string()
    }

    /// `fused`, `plain`, or `mixed` where a layer fell back to its plain reference.
    pub fn kernels(&self) -> &'static str {
        self.network.kernels
    }

    /// All that is said in one recording.
    pub fn transcribe(&mut self, audio: Audio, settings: &TranscribeSettings) -> Result<Transcript> {
        self.transcribe_while(audio, settings, || ControlFlow::Continue(()))
    }

    pub(crate) fn transcribe_while(
        &mut self,
        audio: Audio,
        settings: &TranscribeSettings,
        mut goes_on: impl FnMut() -> ControlFlow<()>,
    ) -> Result<Transcript> {
        let (mut transcript, mut failure) = (Transcript::default(), None);
        self.stream(vec![audio], settings, |_, heard| {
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

    /// Hands over what is heard as it comes, with the recording's place in the list, and keeps none of it.
    /// [`Options::sequences`] windows run at once, but one recording's events all come before the next one's.
    pub fn stream(
        &mut self,
        recordings: Vec<Audio>,
        settings: &TranscribeSettings,
        mut on_heard: impl FnMut(usize, Heard) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut on_event = |recording, event| {
            let heard = match event {
                Event::Segment(segment) => Heard::Segment(segment),
                Event::Progress(done, length) => Heard::Progress(done, length),
                Event::Step => Heard::Nothing,
                Event::End(Ok(language)) => Heard::End(language),
                Event::End(Err(error)) => Heard::Failure(error.into()),
            };
            on_heard(recording, heard)
        };
        self.network.keeps_audio = settings.word_timestamps;
        guarded(|| {
            portfire_speech::transcribe(&mut self.network, &self.rules, recordings, settings, &mut on_event)
        })
    }
}

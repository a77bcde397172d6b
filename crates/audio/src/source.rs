//! A recording, read a little at a time.

use std::io::{Cursor, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use crate::decode::Decoder;
use crate::error::Problem;
use crate::input::Input;
use crate::timeline::Sound;
use crate::{Error, RATE, Result};

/// Speech to transcribe. Nothing is opened until its turn comes, so that a list may be of any length.
pub struct Audio {
    name: String,
    state: State,
    /// What is decoded, and not yet taken. No gap comes before its first sample.
    ready: Sound,
    /// Where that sample lies in the recording.
    position: usize,
}

enum State {
    Unopened(Input),
    Open(Box<Decoder>),
    Ended,
    Failed(Problem),
}

impl Audio {
    /// WAV, MP3, FLAC, Ogg, MP4, WebM and a few more, at any rate and with any channels. The content
    /// decides, not the name.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::new(&path.display().to_string(), State::Unopened(Input::Path(path)))
    }

    /// The same from a stream. `name` is for errors.
    pub fn reader(name: &str, reader: impl Read + Send + Sync + 'static) -> Self {
        Self::new(name, State::Unopened(Input::Stream(Box::new(reader))))
    }

    /// The same from a file's bytes.
    #[doc(hidden)]
    pub fn bytes(name: &str, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::new(name, State::Unopened(Input::Memory(Box::new(Cursor::new(bytes)))))
    }

    /// One channel at 16,000 Hz, from -1 to 1.
    pub fn samples(samples: Vec<f32>) -> Self {
        Self { ready: Sound { samples, ..Sound::default() }, ..Self::new("the audio", State::Ended) }
    }

    fn new(name: &str, state: State) -> Self {
        Self { name: name.into(), state, ready: Sound::default(), position: 0 }
    }

    /// The length that an opened file claims, and the true one once it is all decoded.
    #[doc(hidden)]
    pub fn seconds(&self) -> Option<f64> {
        let gaps: usize = self.ready.gaps.iter().map(|gap| gap.length).sum();
        let decoded = (self.position + self.ready.samples.len() + gaps) as f64 / RATE as f64;
        match &self.state {
            // Of files that are joined, only the first has its say.
            State::Open(decoder) => decoder.seconds().map(|claimed| claimed.max(decoded)),
            State::Ended => Some(decoded),
            State::Unopened(_) | State::Failed(_) => None,
        }
    }

    /// The samples and gaps before what [`peek`](Self::peek) gave.
    #[doc(hidden)]
    pub fn position(&self) -> usize {
        self.position
    }

    /// The next `count` samples, or all that come before a gap or the end. There are none only at the end.
    #[doc(hidden)]
    pub fn peek(&mut self, count: usize) -> Result<&[f32]> {
        while self.decode_towards(count) {}
        let failure = |problem: &str| Err(Error { name: self.name.clone(), problem: problem.into() });
        if let State::Failed(problem) = &self.state
            && !self.has(count)
        {
            return failure(problem);
        }
        let run = self.ready.gaps.front().map_or(self.ready.samples.len(), |gap| gap.before);
        let samples = &self.ready.samples[..count.min(run)];
        if !samples.iter().all(|sample| sample.abs() < 1e9) {
            return failure("has samples that are not finite");
        }
        Ok(samples)
    }

    /// Moves past samples that [`peek`](Self::peek) gave, and past a gap that follows them.
    #[doc(hidden)]
    pub fn skip(&mut self, count: usize) {
        self.ready.samples.drain(..count);
        self.ready.gaps.iter_mut().for_each(|gap| gap.before -= count);
        self.position += count;
        self.pass_gap();
    }

    /// Skips samples, and makes a recording of them that keeps their place.
    #[doc(hidden)]
    pub fn split_off(&mut self, count: usize) -> Self {
        let part = Self { position: self.position, ..Self::samples(self.ready.samples[..count].into()) };
        self.skip(count);
        part
    }

    /// Decodes one packet, if a [`peek`](Self::peek) of `count` would have to. False if it would not.
    #[doc(hidden)]
    pub fn decode_towards(&mut self, count: usize) -> bool {
        if self.has(count) || matches!(self.state, State::Ended | State::Failed(_)) {
            return false;
        }
        let state = std::mem::replace(&mut self.state, State::Ended);
        let advance = || match state {
            State::Unopened(input) => Ok(State::Open(Box::new(Decoder::new(input, &self.name)?))),
            State::Open(mut decoder) => match decoder.read(&mut self.ready)? {
                true => Ok(State::Open(decoder)),
                false => decoder.finish(&mut self.ready).map(|()| State::Ended),
            },
            over => Ok(over),
        };
        // Symphonia panics on some damaged files.
        let state = catch_unwind(AssertUnwindSafe(advance)).unwrap_or_else(|_| Err("is damaged".into()));
        self.state = state.unwrap_or_else(State::Failed);
        self.pass_gap();
        true
    }

    fn has(&self, count: usize) -> bool {
        self.ready.samples.len() >= count || !self.ready.gaps.is_empty()
    }

    fn pass_gap(&mut self) {
        while let Some(gap) = self.ready.gaps.pop_front_if(|gap| gap.before == 0) {
            self.position += gap.length;
        }
    }
}

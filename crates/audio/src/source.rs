//! A recording, read a little at a time.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use symphonia::core::io::{MediaSource, ReadOnlySource};

use crate::decode::Decoder;
use crate::{Error, RATE, Result};

/// Speech to transcribe. Nothing is opened until its turn comes, so that a list may be of any length.
pub struct Audio {
    name: String,
    state: State,
    /// Samples that are decoded, and not yet taken.
    ready: Vec<f32>,
    /// The length of what was given as samples.
    given: Option<f64>,
}

enum State {
    Path(PathBuf),
    Reader(Box<dyn Read + Send + Sync>),
    Open(Box<Decoder>),
    Ended,
}

impl Audio {
    /// WAV, MP3, FLAC, Ogg Vorbis, M4A and a few more, at any rate and with any channels. The content
    /// decides, not the name.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::new(path.display().to_string(), State::Path(path))
    }

    /// The same from a stream. `name` is for errors.
    pub fn reader(name: &str, reader: impl Read + Send + Sync + 'static) -> Self {
        Self::new(name.into(), State::Reader(Box::new(reader)))
    }

    /// One channel at 16,000 Hz, from -1 to 1.
    pub fn samples(samples: Vec<f32>) -> Self {
        let given = Some(samples.len() as f64 / RATE as f64);
        Self { ready: samples, given, ..Self::new("the audio".into(), State::Ended) }
    }

    fn new(name: String, state: State) -> Self {
        Self { name, state, ready: Vec::new(), given: None }
    }

    /// The length that an opened file claims.
    #[doc(hidden)]
    pub fn seconds(&self) -> Option<f64> {
        if let State::Open(decoder) = &self.state { decoder.seconds() } else { self.given }
    }

    /// The next `count` samples, or all that are left.
    #[doc(hidden)]
    pub fn peek(&mut self, count: usize) -> Result<&[f32]> {
        // Symphonia panics on some damaged files.
        let filled = catch_unwind(AssertUnwindSafe(|| self.fill(count))).unwrap_or(Err("is damaged".into()));
        filled.map_err(|problem| Error { name: self.name.clone(), problem })?;
        let samples = &self.ready[..count.min(self.ready.len())];
        if !samples.iter().all(|sample| sample.abs() < 1e9) {
            return Err(Error { name: self.name.clone(), problem: "has samples that are not finite".into() });
        }
        Ok(samples)
    }

    /// Moves past samples that [`peek`](Self::peek) gave.
    #[doc(hidden)]
    pub fn skip(&mut self, count: usize) {
        self.ready.drain(..count);
    }

    fn fill(&mut self, count: usize) -> std::result::Result<(), String> {
        while self.ready.len() < count {
            let opened = match std::mem::replace(&mut self.state, State::Ended) {
                State::Path(path) => File::open(path).and_then(from_file),
                State::Reader(reader) => from_stream(reader),
                State::Open(mut decoder) => {
                    self.given = decoder.seconds();
                    if decoder.read(&mut self.ready)? {
                        self.state = State::Open(decoder);
                    }
                    continue;
                }
                State::Ended => break,
            };
            let source = opened.map_err(|error| format!("cannot be read: {error}"))?.ok_or("is empty")?;
            self.state = State::Open(Box::new(Decoder::new(source, &self.name)?));
        }
        Ok(())
    }
}

/// `None` if there is not one byte.
type Opened = io::Result<Option<Box<dyn MediaSource>>>;

fn from_file(file: File) -> Opened {
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.len() > 0 { Ok(Some(Box::new(file))) } else { from_stream(file) }
}

fn from_stream(mut stream: impl Read + Send + Sync + 'static) -> Opened {
    let mut head = Vec::new();
    stream.by_ref().take(8).read_to_end(&mut head)?;
    let (is_empty, is_mp4) = (head.is_empty(), head.ends_with(b"ftyp"));
    let mut stream = Cursor::new(head).chain(stream);
    if !is_mp4 {
        return Ok((!is_empty).then(|| Box::new(ReadOnlySource::new(stream)) as _));
    }
    // Its index is usually at its end.
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut stream, &mut copy)?;
    copy.rewind()?;
    Ok(Some(Box::new(copy)))
}

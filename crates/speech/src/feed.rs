//! Threads that decode recordings and make their features, so that the device's thread does neither. Each keeps
//! at most two windows of samples, and ends soon after its owner is dropped.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, TryRecvError, channel, sync_channel};
use std::time::Instant;

use portfire_audio::{Audio, HOP, Mel, RATE, Result, is_steady, quietest_point};

/// Less than this, before a gap or the end, holds no word.
const SHORTEST: usize = RATE / 10;

/// What comes next, and where the recording then stands.
pub struct Reading<T> {
    pub next: Result<T>,
    /// In samples.
    pub position: usize,
    /// The recording's length, if that is known.
    pub seconds: Option<f64>,
}

pub enum Next {
    /// It is to be answered with [`Feed::skip`]. Its length is in samples.
    Window {
        features: Vec<f32>,
        length: usize,
    },
    /// It could hold no speech. One is skipped at a time, so that the caller can break off in a long silence.
    Skipped,
    End,
}

pub struct Feed<T> {
    readings: Receiver<Reading<T>>,
    skips: Sender<usize>,
}

impl Feed<Next> {
    /// The recording's windows of `frames` frames.
    pub fn windows(audio: Audio, mel: Arc<Mel>, frames: usize) -> Self {
        let size = frames * HOP;
        Self::start(audio, move |mut reader| {
            loop {
                reader.fill(size)?;
                let next = next_window(&mut reader.audio, &mel, frames);
                let (is_last, is_heard) =
                    (matches!(next, Ok(Next::End) | Err(_)), matches!(next, Ok(Next::Window { .. })));
                reader.send(next).filter(|()| !is_last)?;
                if is_heard {
                    let count = reader.await_skip(2 * size)?;
                    reader.audio.skip(count);
                }
            }
        })
    }

    /// Has the next window begin so many samples into the last.
    pub fn skip(&self, samples: usize) {
        // A thread that has died is noticed by `take`.
        let _ = self.skips.send(samples);
    }
}

impl Feed<Option<Audio>> {
    /// The recording, cut at its pauses into parts of at most `size` samples.
    pub fn parts(audio: Audio, size: usize) -> Self {
        Self::start(audio, move |mut reader| {
            loop {
                reader.fill(size + 1)?;
                let length = reader.audio.peek(size + 1).map(|samples| {
                    if samples.len() > size { quietest_point(&samples[..size]) } else { samples.len() }
                });
                let part = length.map(|length| (length > 0).then(|| reader.audio.split_off(length)));
                let is_last = !matches!(part, Ok(Some(_)));
                reader.send(part).filter(|()| !is_last)?;
            }
        })
    }
}

impl<T: Send + 'static> Feed<T> {
    /// `work` never returns `Some`: it ends by `?`.
    fn start(audio: Audio, work: impl FnOnce(Reader<T>) -> Option<()> + Send + 'static) -> Self {
        let ((sender, readings), (skips, receiver)) = (sync_channel(1), channel());
        // It is not joined, since it may be waiting on a pipe.
        std::thread::spawn(|| work(Reader { audio, readings: sender, skips: receiver }));
        Self { readings, skips }
    }

    /// `None` if nothing is ready by then.
    pub fn take(&self, deadline: Instant) -> Option<Reading<T>> {
        match self.readings.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(reading) => Some(reading),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => panic!("the thread that reads the audio has died"),
        }
    }
}

/// The thread's end of a [`Feed`]. Its methods give `None` once that has been dropped.
struct Reader<T> {
    audio: Audio,
    readings: SyncSender<Reading<T>>,
    skips: Receiver<usize>,
}

impl<T> Reader<T> {
    fn fill(&mut self, count: usize) -> Option<()> {
        while self.audio.decode_towards(count) {
            if self.skips.try_recv() == Err(TryRecvError::Disconnected) {
                return None;
            }
        }
        Some(())
    }

    fn send(&self, next: Result<T>) -> Option<()> {
        self.readings
            .send(Reading { next, position: self.audio.position(), seconds: self.audio.seconds() })
            .ok()
    }

    /// Meanwhile decodes up to `ahead` samples, for the next window.
    fn await_skip(&mut self, ahead: usize) -> Option<usize> {
        loop {
            match self.skips.try_recv() {
                Err(TryRecvError::Empty) if self.audio.decode_towards(ahead) => {}
                Err(_) => return self.skips.recv().ok(),
                Ok(count) => return Some(count),
            }
        }
    }
}

fn next_window(audio: &mut Audio, mel: &Mel, frames: usize) -> Result<Next> {
    let samples = audio.peek(frames * HOP)?;
    let length = samples.len();
    if length == 0 {
        return Ok(Next::End);
    }
    if length >= SHORTEST.min(frames * HOP) {
        let features = mel.features(samples, frames);
        if !is_steady(&features[..length / HOP * mel.bands()], mel.bands()) {
            return Ok(Next::Window { features, length });
        }
    }
    // The window's last moment, too short to judge, may be the start of a word.
    audio.skip(if length == frames * HOP { length - length / 30 } else { length });
    Ok(Next::Skipped)
}

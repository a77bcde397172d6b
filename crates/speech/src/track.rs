//! A recording, or a part of one, heard window after window.

use portfire_audio::{Audio, HOP, Mel, RATE, Segment, is_steady};

use crate::rules::{Prompt, Rules, most_earlier};
use crate::window::Heard;
use crate::{Network, TranscribeSettings, align, segments};

/// Samples for each row of the encoder.
const ROW: usize = 2 * HOP;
/// Less than this, left at a recording's end, holds no word.
const SHORTEST: usize = RATE / 10;
/// Text that needed more heat than this is not a pattern for the next window.
const MAX_CONDITIONING_TEMPERATURE: f32 = 0.5;

pub enum Next {
    Features(Vec<f32>),
    /// It could hold no speech. One is skipped at a time, so that the caller can break off in a long silence.
    Skipped,
    End,
}

pub struct Track {
    pub audio: Audio,
    pub prompt: Prompt,
    /// Where the current window begins in the whole recording, and its length, in samples.
    pub position: usize,
    length: usize,
}

impl Track {
    pub fn new(audio: Audio, prompt: Prompt, position: usize) -> Self {
        Self { audio, prompt, position, length: 0 }
    }

    pub fn next_window(&mut self, mel: &Mel, frames: usize) -> portfire_audio::Result<Next> {
        let samples = self.audio.peek(frames * HOP)?;
        self.length = samples.len();
        if self.length < SHORTEST.min(frames * HOP) {
            return Ok(Next::End);
        }
        let features = mel.features(samples, frames);
        if !is_steady(&features[..self.length / HOP * mel.bands()], mel.bands()) {
            return Ok(Next::Features(features));
        }
        // The window's last moment, too short to judge, may be the start of a word.
        self.skip(if self.length == frames * HOP { self.length - self.length / 30 } else { self.length });
        Ok(Next::Skipped)
    }

    /// Turns the current window's text into segments, and moves past them.
    pub fn take<N: Network>(
        &mut self,
        heard: Heard,
        (network, slot): (&mut N, usize),
        rules: &Rules,
        settings: &TranscribeSettings,
    ) -> Result<Vec<Segment>, N::Error> {
        let rows = self.length.div_ceil(ROW);
        let (pieces, resume) = segments::cut(&rules.tokens, &heard.tokens, rows);
        let mut words = if settings.word_timestamps {
            align::words((network, slot), rules, &heard.prompt, &pieces, rows)?.into_iter()
        } else {
            Vec::new().into_iter()
        };
        // To a hundredth, and never into the next window.
        let end = resume.map_or(self.length, |row| row * ROW);
        let seconds =
            |row: usize| ((self.position + (row * ROW).min(end)) / HOP) as f64 / (RATE / HOP) as f64;
        let mut segments = Vec::new();
        for piece in &pieces {
            let mut segment = Segment::default();
            (segment.text, segment.tokens) = (rules.text(piece.tokens)?, piece.tokens.into());
            segment.words =
                words.next().unwrap_or_default().into_iter().map(|word| word.timed(seconds)).collect();
            segment.start = segment.words.first().map_or(seconds(piece.time.start), |word| word.start);
            segment.end = segment.words.last().map_or(seconds(piece.time.end), |word| word.end);
            if !segment.text.trim().is_empty() {
                segments.push(segment);
            }
        }
        if !segments.is_empty() {
            self.prompt.language = heard.prompt.language;
            self.prompt.earlier.extend(segments.iter().flat_map(|segment| &segment.tokens));
            let has_use = settings.condition_on_previous && heard.temperature <= MAX_CONDITIONING_TEMPERATURE;
            let kept = if has_use { most_earlier(network.dimensions()) } else { 0 };
            self.prompt.earlier.drain(..self.prompt.earlier.len().saturating_sub(kept));
        }
        self.skip(end);
        Ok(segments)
    }

    pub fn skip(&mut self, samples: usize) {
        self.audio.skip(samples);
        self.position += samples;
    }
}

//! A recording, or a part of one, heard window after window.

use std::time::Instant;

use portfire_audio::{HOP, RATE, Segment};

use crate::feed::{Feed, Next, Reading};
use crate::rules::{Prompt, Rules, most_earlier};
use crate::window::Heard;
use crate::{Network, TranscribeSettings, align, segments};

/// Samples for each row of the encoder.
const ROW: usize = 2 * HOP;
/// Text that needed more heat than this is not a pattern for the next window.
const MAX_CONDITIONING_TEMPERATURE: f32 = 0.5;

pub struct Track {
    feed: Feed<Next>,
    pub prompt: Prompt,
    /// Where the current window begins in the whole recording, and its length, in samples.
    position: usize,
    length: usize,
}

impl Track {
    pub fn new(feed: Feed<Next>, prompt: Prompt) -> Self {
        Self { feed, prompt, position: 0, length: 0 }
    }

    /// `None` if it is not ready by then.
    pub fn next_window(&mut self, deadline: Instant) -> Option<Reading<Next>> {
        let reading = self.feed.take(deadline)?;
        if let Ok(Next::Window { length, .. }) = reading.next {
            (self.position, self.length) = (reading.position, length);
        }
        Some(reading)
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
        self.feed.skip(end);
        Ok(segments)
    }
}

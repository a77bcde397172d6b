//! Puts samples where a player would play them. Times are in seconds.

use std::collections::VecDeque;

use crate::RATE;
use crate::error::Problem;
use crate::resample::Resampler;

/// A timestamp that is off by less is only imprecise, and its packet follows the last.
pub const JITTER: f64 = 0.1;
/// A hole shorter than this comes of rounding.
const SHORTEST_HOLE: f64 = 0.01;
/// A hole shorter than this is filled with silence. A longer one is a [`Gap`], since Whisper dates a phrase
/// from the start of the silence before it.
const SHORTEST_GAP: f64 = 2.0;
const MAX_HOURS: f64 = 100_000.0;

/// The part of a track `from` one of its times `to` another is played `at` a time of the file.
#[derive(Clone, Copy)]
pub struct Edit {
    pub from: f64,
    pub to: f64,
    pub at: f64,
}

impl Edit {
    pub fn whole(at: f64) -> Self {
        Self { from: 0.0, to: f64::INFINITY, at }
    }

    pub fn end(&self) -> f64 {
        self.at + self.to - self.from
    }
}

/// Samples at the models' rate.
#[derive(Default)]
pub struct Sound {
    pub samples: Vec<f32>,
    pub gaps: VecDeque<Gap>,
}

/// A time in which the file has no sound. It takes no memory, however long.
pub struct Gap {
    /// The index of the sample that follows it.
    pub before: usize,
    pub length: usize,
}

#[derive(Default)]
pub struct Timeline {
    edits: VecDeque<Edit>,
    /// The track's time for its next sample.
    clock: Option<f64>,
    /// The file's times at which the current stream began, and at which the sound so far ends.
    base: f64,
    end: f64,
    resampler: Option<Resampler>,
}

impl Timeline {
    pub fn begin_stream(&mut self, edits: Vec<Edit>) {
        (self.edits, self.clock, self.base) = (edits.into(), None, self.end);
    }

    pub fn base(&self) -> f64 {
        self.base
    }

    pub fn end(&self) -> f64 {
        self.end
    }

    /// Whether the rest of the track is edited out.
    pub fn is_complete(&self) -> bool {
        self.edits.is_empty()
    }

    /// Moves the clock past a packet, and gives the time at which that begins.
    pub fn advance(&mut self, stamp: Option<f64>, seconds: f64) -> f64 {
        let is_jump = |stamp: &f64| self.clock.is_none_or(|clock| (stamp - clock).abs() > JITTER);
        let start = stamp.filter(is_jump).or(self.clock).unwrap_or(0.0);
        self.clock = Some(start + seconds);
        start
    }

    pub fn add(
        &mut self,
        stamp: Option<f64>,
        rate: usize,
        samples: &[f32],
        out: &mut Sound,
    ) -> Result<(), Problem> {
        if samples.is_empty() {
            return Ok(());
        }
        let start = self.advance(stamp, samples.len() as f64 / rate as f64);
        let index = |time: f64| (((time - start) * rate as f64).round() as usize).min(samples.len());
        while let Some(&edit) = self.edits.front() {
            let played = index(edit.from)..index(edit.to);
            if !played.is_empty() {
                let time = self.base + edit.at + (start - edit.from).max(0.0);
                self.play(time, rate, &samples[played.clone()], out)?;
            }
            if played.end == samples.len() {
                break;
            }
            self.edits.pop_front();
        }
        Ok(())
    }

    /// Sound that would overlap what came before follows it, so that none is lost.
    fn play(&mut self, time: f64, rate: usize, samples: &[f32], out: &mut Sound) -> Result<(), Problem> {
        if time > MAX_HOURS * 3600.0 {
            return Err(format!("is damaged: it has a timestamp past the limit of {MAX_HOURS} hours"));
        }
        let hole = time - self.end;
        let is_gap = hole >= SHORTEST_GAP || (hole > 0.0 && self.resampler.is_none());
        if let Some(old) = self.resampler.take_if(|resampler| is_gap || resampler.rate != rate) {
            old.finish(&mut out.samples);
        }
        let resampler = self.resampler.take().map_or_else(|| Resampler::new(rate), Ok)?;
        let resampler = self.resampler.insert(resampler);
        if is_gap {
            out.gaps
                .push_back(Gap { before: out.samples.len(), length: (hole * RATE as f64).round() as usize });
            self.end = time;
        } else if hole >= SHORTEST_HOLE {
            resampler.push(&vec![0.0; (hole * rate as f64).round() as usize], &mut out.samples);
            self.end = time;
        }
        resampler.push(samples, &mut out.samples);
        self.end += samples.len() as f64 / rate as f64;
        Ok(())
    }

    pub fn finish(&mut self, out: &mut Sound) -> Result<(), Problem> {
        self.resampler.take().ok_or("is empty: it has no samples")?.finish(&mut out.samples);
        Ok(())
    }
}

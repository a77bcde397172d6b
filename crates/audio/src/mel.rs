//! Whisper's log-mel features.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use crate::RATE;

/// Samples from one frame to the next.
pub const HOP: usize = 160;
const FRAME: usize = 400;
const BINS: usize = FRAME / 2 + 1;
/// In powers of ten: the least power, and how far under the loudest a value may be.
const FLOOR: f32 = -10.0;
const RANGE: f32 = 8.0;

pub struct Mel {
    fft: Arc<dyn RealToComplex<f64>>,
    taper: Vec<f64>,
    /// For each band, its first bin and its weights from there.
    filters: Vec<(usize, Vec<f64>)>,
}

impl Mel {
    pub fn new(bands: usize) -> Self {
        let edge = |index: usize| hertz(mel(RATE as f64 / 2.0) * index as f64 / (bands + 1) as f64);
        let filter = |band: usize| {
            let (low, peak, high) = (edge(band), edge(band + 1), edge(band + 2));
            let weight = |bin: usize| {
                let at = (bin * RATE) as f64 / FRAME as f64;
                ((at - low) / (peak - low)).min((high - at) / (high - peak)) * 2.0 / (high - low)
            };
            let first = (0..BINS).find(|&bin| weight(bin) > 0.0).unwrap_or(0);
            (first, (first..BINS).map(weight).take_while(|&weight| weight > 0.0).collect())
        };
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(FRAME),
            taper: (0..FRAME).map(|at| 0.5 - 0.5 * (TAU * at as f64 / FRAME as f64).cos()).collect(),
            filters: (0..bands).map(filter).collect(),
        }
    }

    pub fn bands(&self) -> usize {
        self.filters.len()
    }

    /// `[frames, bands]`, of `samples` followed by silence. There must be at least two frames.
    pub fn features(&self, samples: &[f32], frames: usize) -> Vec<f32> {
        let last = frames * HOP - 1;
        // Frames are centred, and the window is mirrored at both ends.
        let sample =
            |at: usize| samples.get(last - last.abs_diff(at.abs_diff(FRAME / 2))).map_or(0.0, |&x| x.into());
        let (mut input, mut spectrum) = (self.fft.make_input_vec(), self.fft.make_output_vec());
        let mut features = vec![FLOOR; frames * self.bands()];
        let heard = (samples.len() + FRAME / 2).div_ceil(HOP);
        for (frame, row) in features.chunks_mut(self.bands()).enumerate().take(heard) {
            for (at, (input, taper)) in input.iter_mut().zip(&self.taper).enumerate() {
                *input = taper * sample(frame * HOP + at);
            }
            self.fft.process(&mut input, &mut spectrum).expect("the buffers are the transform's own");
            for (value, (first, weights)) in row.iter_mut().zip(&self.filters) {
                let power: f64 =
                    spectrum[*first..].iter().zip(weights).map(|(bin, weight)| bin.norm_sqr() * weight).sum();
                *value = (power as f32).log10().max(FLOOR);
            }
        }
        let lowest = features.iter().copied().fold(FLOOR, f32::max) - RANGE;
        features.iter_mut().for_each(|value| *value = (value.max(lowest) + 4.0) / 4.0);
        features
    }
}

// Slaney's scale: linear up to 1,000 Hz, which is 15 mels, and then 27 mels for each factor of 6.4.
fn mel(hertz: f64) -> f64 {
    if hertz < 1000.0 { hertz * 0.015 } else { 15.0 + 27.0 * (hertz / 1000.0).log(6.4) }
}

fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel / 0.015 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) }
}

//! From any rate to the models', with no delay and no change of length.

use std::ops::RangeInclusive;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

use crate::RATE;

const RATES: RangeInclusive<usize> = 1000..=768_000;

pub struct Resampler {
    pub rate: usize,
    /// `None` where the rate is right already.
    fft: Option<Fft<f32>>,
    waiting: Vec<f32>,
    /// Samples taken in, and samples made, those of the filter's delay included.
    taken: usize,
    made: usize,
}

impl Resampler {
    pub fn new(rate: usize) -> Result<Self, String> {
        if !RATES.contains(&rate) {
            return Err(format!(
                "has {rate} samples a second; the limits are {} and {}",
                RATES.start(),
                RATES.end()
            ));
        }
        let fft = (rate != RATE).then(|| Fft::new(rate, RATE, rate / 8, 1, FixedSync::Both));
        let fft = fft.transpose().map_err(|error| format!("cannot be resampled: {error}"))?;
        Ok(Self { rate, fft, waiting: Vec::new(), taken: 0, made: 0 })
    }

    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        self.taken += samples.len();
        self.filter(samples, out);
    }

    /// Flushes what the filter holds.
    pub fn finish(mut self, out: &mut Vec<f32>) {
        if let Some(fft) = &self.fft {
            self.filter(&vec![0.0; 3 * fft.input_frames_next()], out);
        }
    }

    fn filter(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        let Some(fft) = &mut self.fft else { return out.extend(samples) };
        self.waiting.extend(samples);
        let (inputs, outputs, delay) =
            (fft.input_frames_next(), fft.output_frames_next(), fft.output_delay());
        let (wanted, mut block) =
            (delay..delay + (self.taken * RATE).div_ceil(self.rate), vec![0.0; outputs]);
        for input in self.waiting.chunks_exact(inputs) {
            let input = InterleavedSlice::new(input, 1, inputs).expect("the chunk is whole");
            let mut output =
                InterleavedSlice::new_mut(&mut block[..], 1, outputs).expect("the block is whole");
            fft.process_into_buffer(&input, &mut output, None).expect("the sizes are the filter's own");
            out.extend(
                (self.made..).zip(&block).filter(|(at, _)| wanted.contains(at)).map(|(_, sample)| sample),
            );
            self.made += outputs;
        }
        self.waiting.drain(..self.waiting.len() / inputs * inputs);
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    fn tone(hertz: f64, rate: usize) -> Vec<f32> {
        (0..rate).map(|at| (TAU * hertz * at as f64 / rate as f64).sin() as f32).collect()
    }

    fn resampled(samples: &[f32], rate: usize) -> Vec<f32> {
        let (mut resampler, mut out) = (Resampler::new(rate).unwrap(), Vec::new());
        samples.chunks(777).for_each(|packet| resampler.push(packet, &mut out));
        resampler.finish(&mut out);
        out
    }

    #[test]
    fn a_tone_keeps_its_length_and_its_place_and_one_too_high_is_gone() {
        for rate in [8000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000, 44_101] {
            let (got, want) = (resampled(&tone(100.0, rate), rate), tone(100.0, RATE));
            assert_eq!(got.len(), RATE, "{rate}");
            // The filter's delay is known to half a sample.
            assert!(
                got.iter().zip(want).skip(200).take(RATE - 400).all(|(a, b)| (a - b).abs() < 0.05),
                "{rate}"
            );
        }
        assert!(
            resampled(&tone(9000.0, 48_000), 48_000)[1000..15_000].iter().all(|sample| sample.abs() < 1e-3)
        );
    }
}

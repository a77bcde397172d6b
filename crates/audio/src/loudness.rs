//! What loudness alone tells of speech.

use crate::RATE;

/// About a syllable, in frames.
const BLOCK: usize = 20;
/// The spectrum is judged in this many parts, so that a hum cannot hide a voice.
const PARTS: usize = 8;
/// A unit of the features is 40 dB.
const DECIBEL: f32 = 1.0 / 40.0;
const SWELL: f32 = 3.0 * DECIBEL;

/// Whether no part of the spectrum ever swells above its usual level: silence, or a steady noise. Whisper
/// often hears a phrase in those. `features` are the frames that have audio.
pub fn is_steady(features: &[f32], bands: usize) -> bool {
    let blocks: Vec<&[f32]> = features.chunks_exact(BLOCK * bands).collect();
    if blocks.len() < 5 {
        // One short word has no usual level to rise from.
        return features.windows(2).all(|pair| pair[0] == pair[1]);
    }
    let width = bands.div_ceil(PARTS);
    (0..bands).step_by(width).all(|first| {
        let level = |block: &&[f32]| {
            let values = block.chunks(bands).flat_map(|frame| &frame[first..bands.min(first + width)]);
            values.clone().sum::<f32>() / values.count() as f32
        };
        let mut levels: Vec<f32> = blocks.iter().map(level).collect();
        levels.sort_by(f32::total_cmp);
        levels[levels.len() - 1] - levels[levels.len() / 2] < SWELL
    })
}

/// The middle of the quietest fifth of a second in the last third of `samples`.
pub fn quietest_point(samples: &[f32]) -> usize {
    let length = (RATE / 5).min(samples.len() / 6).max(4);
    let energy =
        |start: &usize| samples[*start..][..length].iter().map(|sample| sample * sample).sum::<f32>();
    let starts = (samples.len() * 2 / 3..samples.len().saturating_sub(length)).step_by(length / 4);
    // Backwards, so that the latest of several silences wins.
    starts
        .rev()
        .min_by(|a, b| energy(a).total_cmp(&energy(b)))
        .map_or(samples.len(), |start| start + length / 2)
}

//! A short convolution of each channel along a sequence.

/// `weights` has a row of `channels` for each tap, the oldest first, and then the bias. `state` has the rows that
/// came before `x`, one fewer than the taps, and is left with the last of them.
pub fn convolve(x: &[f32], weights: &[f32], channels: usize, state: &mut [f32], out: &mut [f32]) {
    assert_eq!((weights.len(), out.len()), (state.len() + 2 * channels, x.len()), "the lengths disagree");
    let (taps, bias) = weights.split_at(weights.len() - channels);
    for (row, out) in x.chunks_exact(channels).zip(out.chunks_exact_mut(channels)) {
        out.copy_from_slice(bias);
        for (inputs, tap) in state.chunks_exact(channels).chain([row]).zip(taps.chunks_exact(channels)) {
            for channel in 0..channels {
                out[channel] += tap[channel] * inputs[channel];
            }
        }
        state.copy_within(channels.., 0);
        state[taps.len() - 2 * channels..].copy_from_slice(row);
    }
}

//! Cutting a window's tokens at their timestamps. Times are rows of the encoder, from the window's start.

use std::ops::Range;

use crate::rules::Tokens;

pub struct Piece<'a> {
    pub tokens: &'a [u32],
    pub time: Range<usize>,
}

/// The finished pieces, and where the next window begins if the last was left unfinished. The window has
/// audio for `length` rows.
pub fn cut<'a>(ids: &Tokens, tokens: &'a [u32], length: usize) -> (Vec<Piece<'a>>, Option<usize>) {
    let is_time = |token: &u32| ids.time(*token).is_some();
    let mut runs: Vec<&[u32]> = tokens.chunk_by(|a, b| !(is_time(a) && is_time(b))).collect();
    let end_of = |run: &[u32]| ids.time(*run[1..].last()?);
    let mut resume = None;
    if let [.., before, last] = runs[..]
        && end_of(last).is_none()
        // Past the audio, or with no progress, there is nothing to come back for.
        && let Some(end) = end_of(before).filter(|end| (1..length).contains(end))
    {
        runs.pop();
        resume = Some(end);
    }
    let piece = |tokens: &'a [u32]| {
        let start = ids.time(tokens[0]).unwrap_or(0);
        Piece { tokens, time: start.min(length)..end_of(tokens).unwrap_or(length).min(length) }
    };
    (runs.into_iter().map(piece).collect(), resume)
}

//! Long text in overlapping windows, since tokenising takes some hundred bytes for each byte of text.

use crate::{Error, Result};

const WINDOW_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 1 << 10;
const MAX_OVERLAP_BYTES: usize = 1 << 20;
/// In a run of one character, a window must start in step with the run's tokens. None is longer than this.
const MAX_SHIFT: usize = 256;

/// What `encode` would give for all of `text`.
///
/// A window's edges disturb only the tokens near them. So the overlap is tokenised alone too: where it
/// agrees with both windows, they are joined.
pub fn encode(text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
    let mut end = text.floor_char_boundary(WINDOW_BYTES);
    let mut tokens = encode(&text[..end])?;
    'windows: while end < text.len() {
        let (seam, next_end) = (end, text.floor_char_boundary(end + WINDOW_BYTES));
        let longer = std::iter::successors(Some(4 * OVERLAP_BYTES), |bytes| Some(4 * bytes));
        let overlaps = (OVERLAP_BYTES..=OVERLAP_BYTES + MAX_SHIFT).chain(longer);
        for bytes in overlaps.take_while(|&bytes| bytes <= MAX_OVERLAP_BYTES) {
            let start = text.floor_char_boundary(seam.saturating_sub(bytes));
            let overlap = encode(&text[start..seam])?;
            let common_end = agreement(tokens.iter().rev(), overlap.iter().rev());
            if 2 * common_end < overlap.len() {
                continue;
            }
            let next = encode(&text[start..next_end])?;
            let common_start = agreement(next.iter(), overlap.iter());
            if common_start + common_end > overlap.len()
                || common_end == overlap.len() && (start == 0 || overlap.is_empty())
            {
                tokens.truncate(tokens.len() - (overlap.len() - common_start));
                tokens.extend(&next[common_start..]);
                end = next_end;
                continue 'windows;
            }
        }
        let most = MAX_OVERLAP_BYTES >> 20;
        return Err(Error::Tokenizer(format!(
            "it finds no place to part the text in the {most} MiB before byte {seam}"
        )));
    }
    Ok(tokens)
}

fn agreement<'a>(first: impl Iterator<Item = &'a u32>, second: impl Iterator<Item = &'a u32>) -> usize {
    first.zip(second).take_while(|(first, second)| first == second).count()
}

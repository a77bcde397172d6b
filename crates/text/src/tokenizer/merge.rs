//! The merge loop of byte-pair encoding, which SentencePiece shares.
//! The BPE of `tokenizers` gives each merge a rank of its own, but SentencePiece's scores can tie.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Splits `text` into characters, then joins neighbours for as long as `rank` knows a pair: the lowest rank
/// first, and the leftmost among equals. `rank` is given the pair's text and the length of its left half.
pub fn merge(text: &str, rank: impl Fn(&str, usize) -> Option<usize>) -> Vec<&str> {
    // Symbols form a linked list over byte offsets. Offsets at which none starts have no end.
    let mut end_of = vec![None; text.len() + 1];
    let mut start_before = vec![None; text.len() + 1];
    for (start, character) in text.char_indices() {
        end_of[start] = Some(start + character.len_utf8());
        start_before[start + character.len_utf8()] = Some(start);
    }

    let pair_at = |start: usize, end_of: &[Option<usize>]| {
        let middle = end_of[start]?;
        let end = end_of[middle]?;
        Some(Reverse((rank(&text[start..end], middle - start)?, start, middle, end)))
    };
    let mut pairs: BinaryHeap<_> = (0..text.len()).filter_map(|start| pair_at(start, &end_of)).collect();
    while let Some(Reverse((_, start, middle, end))) = pairs.pop() {
        let is_stale = end_of[start] != Some(middle) || end_of[middle] != Some(end);
        if is_stale {
            continue;
        }
        (end_of[start], end_of[middle], start_before[end]) = (Some(end), None, Some(start));
        pairs.extend(start_before[start].and_then(|before| pair_at(before, &end_of)));
        pairs.extend(pair_at(start, &end_of));
    }

    end_of.iter().enumerate().filter_map(|(start, &end)| Some(&text[start..end?])).collect()
}

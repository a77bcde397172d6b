//! When each word was said: the path through the attention that the text pays to the audio.

use std::ops::Range;

use portfire_audio::Word;
use portfire_sched::Batch;
use portfire_text::TextStream;

use crate::rules::{Prompt, Rules};
use crate::segments::Piece;
use crate::window::span_in_slot;
use crate::{Network, Result};

const MEDIAN_WIDTH: usize = 7;
const WITHOUT_SPACES: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];

/// A word, timed in rows of the encoder.
pub struct Placed {
    text: String,
    time: Range<usize>,
}

impl Placed {
    pub fn timed(self, seconds: impl Fn(usize) -> f64) -> Word {
        let mut word = Word::default();
        (word.start, word.end, word.text) = (seconds(self.time.start), seconds(self.time.end), self.text);
        word
    }
}

/// The words of each piece. The window has audio for `rows` rows.
pub fn words<N: Network>(
    (network, slot): (&mut N, usize),
    rules: &Rules,
    prompt: &Prompt,
    pieces: &[Piece],
    rows: usize,
) -> std::result::Result<Vec<Vec<Placed>>, N::Error> {
    let (ids, dimensions) = (&rules.tokens, network.dimensions());
    let text_of = |piece: &Piece| piece.tokens.iter().copied().filter(|&token| token < ids.end).collect();
    let texts: Vec<Vec<u32>> = pieces.iter().map(text_of).collect();
    let mut tokens: Vec<u32> =
        [Some(ids.start), prompt.language, prompt.task].into_iter().flatten().collect();
    // A row predicts the token after it, so that of `no_timestamps` looks at the first word.
    let (first, count) = (tokens.len(), texts.concat().len() + 1);
    if count == 1 {
        return Ok(Vec::new());
    }
    tokens.extend([ids.no_timestamps].into_iter().chain(texts.concat()).chain([ids.end]));
    tokens.truncate(dimensions.context);

    let batch = Batch { spans: vec![span_in_slot(slot, dimensions, 0, &tokens)] };
    let mut affinity = vec![vec![0.0; rows]; count];
    for scores in network.scores(&batch, &ids.alignment_heads)? {
        let weights = standardised(
            scores.chunks(dimensions.frames / 2).map(|scores| softmax(&scores[..rows])).collect(),
        );
        for (sums, weights) in affinity.iter_mut().zip(&weights[first..]) {
            sums.iter_mut().enumerate().for_each(|(row, sum)| *sum += median_around(weights, row));
        }
    }
    let (starts, mut done) = (onsets(&affinity), 0);
    let has_spaces = !rules.language(prompt).is_some_and(|code| WITHOUT_SPACES.contains(&code));
    let mut words = Vec::new();
    for (piece, text) in pieces.iter().zip(&texts) {
        let mut own = join(rules, text, &starts[done..], has_spaces)?;
        // The path cannot skip a pause, so it gives the pause to the word after it.
        if let Some(word) = own.first_mut().filter(|word| word.time.contains(&piece.time.start)) {
            word.time.start = piece.time.start;
        }
        words.push(own);
        done += text.len();
    }
    Ok(words)
}

/// `starts` has each token's time, and one more.
fn join(rules: &Rules, tokens: &[u32], starts: &[usize], has_spaces: bool) -> Result<Vec<Placed>> {
    let mut stream = TextStream::new(rules.tokenizer.clone(), &[], &[]);
    let (mut words, mut first) = (Vec::<Placed>::new(), 0);
    for (index, &token) in tokens.iter().enumerate() {
        let mut text = stream.push(token)?;
        if index + 1 == tokens.len() {
            text += &stream.finish()?;
        }
        if text.is_empty() {
            continue;
        }
        let (time, is_spoken) = (starts[first]..starts[index + 1], text.contains(char::is_alphanumeric));
        first = index + 1;
        match words.last_mut() {
            Some(word)
                if word.text.trim().is_empty() || !text.starts_with(' ') && (has_spaces || !is_spoken) =>
            {
                word.text += &text;
                // Punctuation takes the time of a pause, which is no part of the word.
                word.time.end = if is_spoken { time.end } else { word.time.end };
            }
            _ => words.push(Placed { text, time }),
        }
    }
    Ok(words)
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let total = portfire_cpu::peak_and_log_sum(scores).1;
    scores.iter().map(|score| (score - total).exp()).collect()
}

/// Gives each column a mean of 0 and a deviation of 1.
fn standardised(mut rows: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    let count = rows.len() as f32;
    for column in 0..rows[0].len() {
        let mean = rows.iter().map(|row| row[column]).sum::<f32>() / count;
        let deviation = (rows.iter().map(|row| (row[column] - mean).powi(2)).sum::<f32>() / count).sqrt();
        rows.iter_mut().for_each(|row| row[column] = (row[column] - mean) / deviation.max(1e-20));
    }
    rows
}

/// The ends are mirrored.
fn median_around(values: &[f32], centre: usize) -> f32 {
    let last = values.len() - 1;
    let mut near: [f32; MEDIAN_WIDTH] = std::array::from_fn(|at| {
        values[last.saturating_sub(last.abs_diff((centre + at).abs_diff(MEDIAN_WIDTH / 2)))]
    });
    *near.select_nth_unstable_by(MEDIAN_WIDTH / 2, f32::total_cmp).1
}

/// Dynamic time warping: where the path of the greatest affinity, from corner to corner, enters each row.
fn onsets(affinity: &[Vec<f32>]) -> Vec<usize> {
    let (tokens, times) = (affinity.len(), affinity[0].len());
    let mut best = vec![vec![f32::NEG_INFINITY; times + 1]; tokens + 1];
    best[0][0] = 0.0;
    let before = |best: &[Vec<f32>], token: usize, time: usize| {
        let ways = [(token - 1, time - 1), (token - 1, time), (token, time - 1)];
        ways.into_iter()
            .max_by(|a, b| best[a.0][a.1].total_cmp(&best[b.0][b.1]))
            .expect("there are three ways")
    };
    for token in 1..=tokens {
        for time in 1..=times {
            let from = before(&best, token, time);
            best[token][time] = best[from.0][from.1] + affinity[token - 1][time - 1];
        }
    }
    let (mut onsets, mut at) = (vec![0; tokens], (tokens, times));
    while at.0 > 0 && at.1 > 0 {
        onsets[at.0 - 1] = at.1 - 1;
        at = before(&best, at.0, at.1);
    }
    onsets
}

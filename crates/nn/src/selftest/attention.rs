//! Attention, with its rotary positions and its cache, over several steps of several sequences.

use std::rc::Rc;

use portfire_sched::{Batch, PAGE, Span, Token};

use super::{Case, dot, error, noise, tensor, widen};
use crate::{AttentionShape, Cache, Placement, ops};

/// Queries, keys, weights and values are each rounded to f16, and scores are several units large.
const TOLERANCE: f64 = 0.012;

/// The new tokens of two sequences, step by step.
const SHORT: &[[usize; 2]] = &[[1, 1], [70, 3], [1, 28], [57, 0], [1, 1], [1, 1], [0, 1]];
const LONG: &[[usize; 2]] = &[[400, 127], [1, 1], [1, 1], [250, 0], [1, 0]];

pub fn cases() -> Vec<Case> {
    let shapes = [
        (9, 3, 64, None, SHORT),
        (2, 2, 128, None, SHORT),
        (4, 1, 128, Some(45), SHORT),
        (10, 1, 24, Some(1), SHORT),
        (12, 1, 80, None, SHORT),
        (2, 1, 256, None, SHORT),
        (2, 1, 32, None, LONG),
        (2, 1, 32, Some(200), LONG),
    ];
    let case = |(query_heads, key_value_heads, dim, window, steps): (
        usize,
        usize,
        usize,
        Option<usize>,
        &'static [_],
    )| {
        let frequencies = (0..dim / 2).map(|i| 1e4f64.powf(-2.0 * i as f64 / dim as f64)).collect();
        let mut shape = AttentionShape::new(query_heads, key_value_heads, frequencies);
        // Sharp, so that a wrong key or position cannot hide in an average.
        (shape.scale, shape.window) = (2.0 * shape.scale, window);
        let keys: usize = steps.iter().map(|step: &[usize; 2]| step[0]).sum();
        let window = window.map(|window| format!(", window {window}")).unwrap_or_default();
        let name = format!("attention, {query_heads}/{key_value_heads} heads of {dim}, {keys} keys{window}");
        Case::new(name, TOLERANCE, move |placement| worst_step(placement, &shape, steps))
    };
    shapes.into_iter().map(case).collect()
}

fn worst_step(placement: &Placement, shape: &AttentionShape, steps: &[[usize; 2]]) -> f64 {
    const PAGES: usize = 43;
    let cache = Rc::new(Cache::new(placement, std::slice::from_ref(shape), PAGES));
    let width = (shape.query_heads + 2 * shape.key_value_heads) * shape.head_dim;
    let mut histories: [Vec<Vec<f64>>; 2] = Default::default();
    let mut worst = 0f64;
    for (seed, counts) in (0..).zip(steps) {
        let joined = noise((counts[0] + counts[1]) * width, seed);
        let (mut rows, mut batch, mut want) = (joined.chunks(width), Batch::default(), Vec::new());
        for (sequence, history) in
            histories.iter_mut().enumerate().filter(|(sequence, _)| counts[*sequence] > 0)
        {
            let start = history.len();
            for row in rows.by_ref().take(counts[sequence]) {
                history.push(rotated(widen(row), history.len(), shape));
                want.extend(attend_last(history, shape));
            }
            // Scattered, and interleaved with the other sequence's.
            let pages =
                (0..history.len().div_ceil(PAGE)).map(|page| ((2 * page + sequence) * 17 % PAGES) as u32);
            let tokens = vec![Token::Known(0); counts[sequence]];
            batch.spans.push(Span { start, tokens, pages: pages.collect(), ..Span::filler(0) });
        }
        let joined = tensor(&joined, [batch.rows(), width], placement);
        worst = worst.max(error(ops::attend(joined, 0, &cache.step_once(placement, &batch)), &want));
    }
    worst
}

fn rotated(mut row: Vec<f64>, position: usize, shape: &AttentionShape) -> Vec<f64> {
    for head in row.chunks_mut(shape.head_dim).take(shape.query_heads + shape.key_value_heads) {
        for (i, frequency) in shape.frequencies.iter().enumerate() {
            let ((sin, cos), other) = ((position as f64 * frequency).sin_cos(), i + shape.head_dim / 2);
            (head[i], head[other]) = (head[i] * cos - head[other] * sin, head[other] * cos + head[i] * sin);
        }
    }
    row
}

/// The output for the last row of `history`.
fn attend_last(history: &[Vec<f64>], shape: &AttentionShape) -> Vec<f64> {
    let dim = shape.head_dim;
    let visible = &history[history.len().saturating_sub(shape.window.unwrap_or(usize::MAX))..];
    let mut out = vec![0.0; shape.query_heads * dim];
    for (head, (out, query)) in out.chunks_mut(dim).zip(history[history.len() - 1].chunks(dim)).enumerate() {
        let key_at = (shape.query_heads + head * shape.key_value_heads / shape.query_heads) * dim;
        let weight = |row: &Vec<f64>| (dot(query, &row[key_at..][..dim]) * f64::from(shape.scale)).exp();
        let weights: Vec<f64> = visible.iter().map(weight).collect();
        let total: f64 = weights.iter().sum();
        for (row, weight) in visible.iter().zip(weights) {
            let value = &row[key_at + shape.key_value_heads * dim..];
            out.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight / total * value);
        }
    }
    out
}

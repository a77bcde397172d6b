//! Attention to another sequence's keys, and to a page that was copied.

use std::rc::Rc;

use portfire_sched::{Batch, Span};

use super::{Case, dot, error, noise, tensor, widen};
use crate::{AttentionShape, Cache, Capacity, DeviceMap, Placement, Rows, ops};

const HEADS: usize = 3;
const DIM: usize = 64;
const WIDTH: usize = HEADS * DIM;
/// Enough for decode attention to take its smallest cubes.
const SEQUENCES: usize = 130;
/// The cache is f16.
const TOLERANCE: f64 = 1e-2;

pub fn cases() -> Vec<Case> {
    let shapes: [(_, &[usize]); _] =
        [([300, 45], &[1; 3]), ([33, 300], &[5, 1, 70]), ([1, 64], &[1; 3]), ([100, 20], &[1; SEQUENCES])];
    let cross = shapes.map(|(keys, counts)| {
        let (spans, tokens) = (counts.len(), counts.iter().sum::<usize>());
        let name = format!("cross-attention, {keys:?} keys, {tokens} tokens in {spans} spans");
        Case::new(name, TOLERANCE, move |placement| cross_error(placement, keys, counts))
    });
    cross
        .into_iter()
        .chain([Case::new("attention, after a page is copied".into(), TOLERANCE, fork_error)])
        .collect()
}

/// `rows` end in keys and then values.
fn attend(query: &[f32], rows: &[&[f32]]) -> Vec<f64> {
    let head = |head: usize| {
        let part = |row: &[f32], back: usize| widen(&row[row.len() - back * WIDTH + head * DIM..][..DIM]);
        let query = widen(&query[head * DIM..][..DIM]);
        let weights: Vec<f64> =
            rows.iter().map(|row| (dot(&query, &part(row, 2)) / (DIM as f64).sqrt()).exp()).collect();
        let values: Vec<_> = rows.iter().map(|row| part(row, 1)).collect();
        let mix = |at| {
            values.iter().zip(&weights).map(|(value, weight): (&Vec<f64>, _)| value[at] * weight).sum::<f64>()
        };
        (0..DIM).map(|at| mix(at) / weights.iter().sum::<f64>()).collect::<Vec<_>>()
    };
    (0..HEADS).flat_map(head).collect()
}

fn cache(placement: &Placement, shape: AttentionShape) -> Rc<Cache> {
    let capacity = Capacity {
        sequences: SEQUENCES,
        context: 96,
        step_tokens: SEQUENCES,
        source_pages: if shape.is_cross { 20 } else { 0 },
        forks: true,
        ..Capacity::default()
    };
    Rc::new(Cache::new(DeviceMap::on(placement), &shape.into(), capacity))
}

fn cross_error(placement: &Placement, keys: [usize; 2], counts: &[usize]) -> f64 {
    let shape = AttentionShape { is_causal: false, is_cross: true, ..AttentionShape::new(HEADS, HEADS, DIM) };
    let (cache, sources) =
        (cache(placement, shape), [0, 1].map(|own| noise(keys[own] * 2 * WIDTH, 1 + own as u64)));
    let step = |spans| cache.inputs(&Batch { spans }, Rows::All).1;
    let encoded = [(10, keys[0]), (0, keys[1])].map(|(page, length)| Span::encoding(page, &vec![0; length]));
    let all = tensor(&sources.concat(), [keys[0] + keys[1], 2 * WIDTH], placement);
    ops::remember(all, 0, &step(encoded.to_vec()));
    let readers = counts.iter().copied().zip([1, 1, 0].into_iter().cycle());
    let span = |(count, own): (usize, usize)| Span {
        source: encoded[own].source,
        ..Span::alone(7, &vec![0; count])
    };
    let spans = readers.clone().map(span).collect();
    let slots: Vec<usize> = readers.flat_map(|(count, own)| vec![own; count]).collect();
    let queries = noise(slots.len() * WIDTH, 3);
    let of_row =
        |(query, &slot): (_, &usize)| attend(query, &sources[slot].chunks(2 * WIDTH).collect::<Vec<_>>());
    let want: Vec<f64> = queries.chunks(WIDTH).zip(&slots).flat_map(of_row).collect();
    error(ops::attend(tensor(&queries, [slots.len(), WIDTH], placement), None, 0, &step(spans)), &want)
}

/// Two sequences share 40 tokens, and then each takes two of its own.
fn fork_error(placement: &Placement) -> f64 {
    const SHARED: usize = 40;
    let (cache, joined) =
        (cache(placement, AttentionShape::new(HEADS, HEADS, DIM)), noise((SHARED + 4) * 3 * WIDTH, 4));
    let rows: Vec<&[f32]> = joined.chunks(3 * WIDTH).collect();
    let run = |rows: &[&[f32]], spans| {
        let step = cache.inputs(&Batch { spans }, Rows::All).1;
        ops::attend(tensor(&rows.concat(), [rows.len(), 3 * WIDTH], placement), None, 0, &step)
    };
    let both = |start, fork| {
        vec![Span::alone(start, &[0]), Span { pages: vec![0, 5], fork, ..Span::alone(start, &[0]) }]
    };
    run(&rows[..SHARED], vec![Span::alone(0, &[0; SHARED])]);
    run(&rows[SHARED..SHARED + 2], both(SHARED, Some(1)));
    let want = [SHARED, SHARED + 1]
        .map(|own| attend(rows[own + 2], &[&rows[..SHARED], &[rows[own], rows[own + 2]]].concat()));
    error(run(&rows[SHARED + 2..], both(SHARED + 1, None)), &want.concat())
}

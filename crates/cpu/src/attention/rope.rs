//! Rotary position embedding, with the halves of a head paired as `transformers` pairs them.

use super::Heads;
use crate::memory::Disjoint;
use crate::pool;
use crate::rowwise::task_rows;

/// Writes the rotated queries to `queries`, and returns the rotated keys.
pub fn rotate(
    heads: Heads,
    qkv: &[f32],
    positions: &[usize],
    frequencies: &[f64],
    queries: &mut [f32],
) -> Vec<f32> {
    let (query_width, key_width) = (heads.query * heads.dim, heads.key_value * heads.dim);
    let width = query_width + 2 * key_width;
    let mut keys = vec![0.0; positions.len() * key_width];
    let shared_keys = Disjoint::new(&mut keys);
    pool::run_chunks(queries, task_rows(width) * query_width, |start, queries| {
        let (mut sines, mut cosines) = (vec![0.0; frequencies.len()], vec![0.0; frequencies.len()]);
        for (token, queries) in (start / query_width..).zip(queries.chunks_exact_mut(query_width)) {
            for ((sine, cosine), frequency) in sines.iter_mut().zip(&mut cosines).zip(frequencies) {
                // An f32 angle would be a hundredth of a radian out, far into a long context.
                let turn = (positions[token] as f64 * frequency).sin_cos();
                (*sine, *cosine) = (turn.0 as f32, turn.1 as f32);
            }
            // SAFETY: the task that has a token's queries is the only one to take its keys.
            let keys = unsafe { shared_keys.slice(token * key_width..(token + 1) * key_width) };
            let row = &qkv[token * width..][..width];
            rotate_heads(row, &sines, &cosines, queries);
            rotate_heads(&row[query_width..], &sines, &cosines, keys);
        }
    });
    keys
}

fn rotate_heads(heads: &[f32], sines: &[f32], cosines: &[f32], out: &mut [f32]) {
    let half = sines.len();
    for (head, out) in heads.chunks_exact(2 * half).zip(out.chunks_exact_mut(2 * half)) {
        let ((first, second), (out_first, out_second)) = (head.split_at(half), out.split_at_mut(half));
        for i in 0..half {
            out_first[i] = first[i] * cosines[i] - second[i] * sines[i];
            out_second[i] = second[i] * cosines[i] + first[i] * sines[i];
        }
    }
}

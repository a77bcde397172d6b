//! Sampling tokens on the card, against the host's sorting sampler with the same noise.

use portfire_kernels::{Gpu, NON_FINITE};
use portfire_sched::SamplingParams;

use super::{Case, noise};

const ROWS: usize = 12;

pub fn cases(gpu: &Gpu) -> Vec<Case> {
    let warm = SamplingParams { temperature: 1.3, seed: 5, ..SamplingParams::GREEDY };
    let settings = [
        ("greedy", SamplingParams::GREEDY),
        ("temperature", warm),
        ("top-k", SamplingParams { top_k: 7, ..warm }),
        ("top-p", SamplingParams { top_p: 0.3, ..warm }),
        ("min-p", SamplingParams { min_p: 0.6, ..warm }),
        ("all filters", SamplingParams { top_k: 50, top_p: 0.7, min_p: 0.05, ..warm }),
    ];
    let case = |vocabulary: usize, (name, sampling): (&str, SamplingParams)| {
        let gpu = gpu.clone();
        Case::new(format!("sampling, {name}, {vocabulary} tokens"), 0.0, move |_| {
            wrong_share(&gpu, vocabulary, sampling)
        })
    };
    [101, 9001].into_iter().flat_map(|vocabulary| settings.map(|setting| case(vocabulary, setting))).collect()
}

fn wrong_share(gpu: &Gpu, vocabulary: usize, sampling: SamplingParams) -> f64 {
    let mut logits: Vec<f32> =
        noise(ROWS * vocabulary, 6).iter().map(|value| value * value * value).collect();
    for (row, wild) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().enumerate() {
        logits[(row + 1) * vocabulary - 1] = wild;
    }
    let words: Vec<u32> = (0..ROWS).flat_map(|position| sampling.words(position)).collect();
    let [on_card, settings] = [bytemuck::cast_slice(&logits), bytemuck::cast_slice(&words)]
        .map(|bytes| gpu.client.create_from_slice(bytes));
    let sampled = gpu.client.empty(4 * ROWS);
    portfire_kernels::sample(gpu, &on_card, ROWS, vocabulary, &settings, &sampled);

    let got: Vec<u32> = bytemuck::pod_collect_to_vec(&gpu.client.read_one_unchecked(sampled));
    let want = logits
        .chunks(vocabulary)
        .enumerate()
        .map(|(position, row)| sampling.sample(row, position).unwrap_or(NON_FINITE));
    want.zip(got).filter(|(want, got)| want != got).count() as f64 / ROWS as f64
}

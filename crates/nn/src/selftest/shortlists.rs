//! The best tokens of some rows, against a sort.

use portfire_core::Shortlist;

use super::{Case, noise};
use crate::Placement;

const COUNT: usize = 9;

pub fn cases() -> Vec<Case> {
    let case = |vocabulary: usize| {
        Case::new(format!("shortlists, {vocabulary} tokens"), 1e-4, move |placement| {
            error(placement, vocabulary)
        })
    };
    [7, 70001].map(case).into()
}

#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
fn shortlists(placement: &Placement, mut logits: Vec<f32>, apart: &[Vec<u32>]) -> Vec<Shortlist> {
    #[cfg(feature = "gpu")]
    if let Some(gpu) = placement.gpu() {
        let on_card = gpu.client.create_from_slice(bytemuck::cast_slice(&logits));
        return crate::shortlists_on_card(
            (gpu, &gpu.client),
            &on_card,
            logits.len() / apart.len(),
            apart,
            COUNT,
        )()
        .unwrap_or_default();
    }
    portfire_cpu::shortlists(&mut logits, apart, COUNT)
}

fn error(placement: &Placement, vocabulary: usize) -> f64 {
    let apart = [vec![], vec![6, 0], Vec::from_iter((1..vocabulary as u32).step_by(3))];
    // Coarse, so that some are equal.
    let logits =
        Vec::from_iter(noise(3 * vocabulary, 5).iter().map(|value| (40.0 * value).round() / 8.0 + 0.0));
    let got = shortlists(placement, logits.clone(), &apart);
    let of_row = |(index, (row, apart)): (usize, (&[f32], &Vec<u32>))| {
        let mut others =
            Vec::from_iter((0..).zip(row.iter().copied()).filter(|(token, _)| !apart.contains(token)));
        let log_sum = others.iter().map(|&(_, logit)| f64::from(logit).exp()).sum::<f64>().ln();
        others.sort_by(|first, second| second.1.total_cmp(&first.1));
        others.truncate(COUNT);
        let apart = Vec::from_iter(apart.iter().map(|&token| row[token as usize]));
        let got =
            got.get(index).filter(|got| got.best == others && got.apart == apart && got.log_sum.is_finite());
        got.map_or(f64::INFINITY, |got| (f64::from(got.log_sum) - log_sum).abs())
    };
    logits.chunks(vocabulary).zip(&apart).enumerate().map(of_row).fold(0.0, f64::max)
}

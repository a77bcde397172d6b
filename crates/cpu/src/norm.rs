//! Normalising each token's row.

use crate::pool::{self, task_rows};
use crate::simd::LANES;

/// Divides each row of `weight.len()` values by its root mean square, and multiplies it by `weight`.
pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    each_row(x, weight.len(), out, &|x, out| rms_norm_row(x, weight, epsilon, out));
}

/// Like [`rms_norm`], once the row's mean is taken off; then adds `bias`.
pub fn layer_norm(x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
    assert_eq!(weight.len(), bias.len(), "the weight and the bias differ in length");
    each_row(x, weight.len(), out, &|x, out| {
        let mean = mean_of(x, |x| x);
        let scale = (mean_of(x, |x| (x - mean) * (x - mean)) + epsilon).sqrt().recip();
        for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
            *out = (x - mean) * scale * weight + bias;
        }
    });
}

pub(crate) fn rms_norm_row(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let scale = (mean_of(x, |x| x * x) + epsilon).sqrt().recip();
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
        *out = x * scale * weight;
    }
}

fn each_row(x: &[f32], width: usize, out: &mut [f32], work: &(impl Fn(&[f32], &mut [f32]) + Sync)) {
    assert!(width > 0 && x.len().is_multiple_of(width), "{} values are not rows of {width}", x.len());
    assert_eq!(x.len(), out.len(), "the input and the output differ in length");
    pool::run_chunks(out, task_rows(width) * width, |start, out| {
        x[start..].chunks_exact(width).zip(out.chunks_exact_mut(width)).for_each(|(x, out)| work(x, out));
    });
}

/// Keeps several sums, which lets the compiler vectorise it.
fn mean_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for (sum, &value) in sums.iter_mut().zip(chunk) {
            *sum += term(value);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value))).sum::<f32>() / values.len() as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    #[test]
    fn norms_match_f64() {
        for (rows, width) in [(0, 4), (1, 1), (3, 7), (2, 576), (70, 501)] {
            let (x, weight, bias) = (noise(rows * width, 1), noise(width, 2), noise(width, 3));
            let (mut rms, mut layer) = (vec![f32::NAN; x.len()], vec![f32::NAN; x.len()]);
            rms_norm(&x, &weight, 0.25, &mut rms);
            layer_norm(&x, &weight, &bias, 0.25, &mut layer);
            for at in 0..x.len() {
                let row = x[at - at % width..][..width].iter().map(|&x| f64::from(x));
                let normed = |centre: f64| {
                    let square = row.clone().map(|x| (x - centre).powi(2)).sum::<f64>() / width as f64;
                    (f64::from(x[at]) - centre) * f64::from(weight[at % width]) / (square + 0.25).sqrt()
                };
                assert_close(rms[at], normed(0.0), 1e-6 * normed(0.0).abs(), (rows, width));
                let expected = normed(row.clone().sum::<f64>() / width as f64) + f64::from(bias[at % width]);
                assert_close(layer[at], expected, 5e-6, (rows, width));
            }
        }
    }

    #[test]
    fn non_finite_values_stay_so() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut out = [0.0; 2];
            rms_norm(&[bad, 1.0], &[1.0, 1.0], 1e-5, &mut out);
            assert!(!out[0].is_finite());
        }
    }
}

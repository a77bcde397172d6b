//! The sum that a softmax divides by.

use crate::simd::{Isa, Kernel, Simd};

/// The largest value, and `ln Σ exp(value)`. Both are -∞ where every value is.
pub fn peak_and_log_sum(values: &[f32]) -> (f32, f32) {
    let mut result = (f32::NEG_INFINITY, f32::NEG_INFINITY);
    Isa::best().run(LogSum { values, result: &mut result });
    result
}

struct LogSum<'a> {
    values: &'a [f32],
    result: &'a mut (f32, f32),
}

impl Kernel for LogSum<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (vectors, rest) = self.values.as_chunks();
        let (mut peaks, mut sums) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
        for vector in vectors {
            peaks = s.max(peaks, s.load(vector));
        }
        let peak = rest.iter().copied().fold(s.max_lane(peaks), f32::max);
        if peak == f32::NEG_INFINITY {
            return;
        }
        for vector in vectors {
            sums = s.add(sums, s.exp(s.add(s.load(vector), s.splat(-peak))));
        }
        let sum = s.sum_lanes(sums) + rest.iter().map(|value| (value - peak).exp()).sum::<f32>();
        *self.result = (peak, peak + sum.ln());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    #[test]
    fn matches_f64_with_some_values_ruled_out() {
        let mut values: Vec<f32> = noise(1003, 1).iter().map(|value| 9.0 * value).collect();
        values[5..300].fill(f32::NEG_INFINITY);
        let want = values.iter().map(|&value| f64::from(value).exp()).sum::<f64>().ln();
        assert!((f64::from(peak_and_log_sum(&values).1) - want).abs() < 1e-4);
        assert_eq!(peak_and_log_sum(&values[5..300]), (f32::NEG_INFINITY, f32::NEG_INFINITY));
    }
}

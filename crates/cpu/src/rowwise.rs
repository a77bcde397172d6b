//! Operations on each token's row by itself.

use crate::pool;
use crate::simd::{Isa, Kernel, LANES, Simd};

/// Values enough to be worth another thread's while.
const TASK_VALUES: usize = 1 << 14;

/// The number of rows of `width` values that make a task.
pub(crate) fn task_rows(width: usize) -> usize {
    TASK_VALUES.div_ceil(width)
}

/// Divides each row of `weight.len()` values by its root mean square, and multiplies it by `weight`.
pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let width = weight.len();
    assert!(width > 0 && x.len().is_multiple_of(width), "{} values are not rows of {width}", x.len());
    assert_eq!(x.len(), out.len(), "the input and the output differ in length");
    pool::run_chunks(out, task_rows(width) * width, |start, out| {
        for (x, out) in x[start..].chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            let scale = (sum_of_squares(x) / width as f32 + epsilon).sqrt().recip();
            for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                *out = x * scale * weight;
            }
        }
    });
}

/// Keeps several sums, which lets the compiler vectorise it.
fn sum_of_squares(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<{ 2 * LANES }>();
    let mut sums = [0.0; 2 * LANES];
    for chunk in chunks {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += value * value;
        }
    }
    sums.into_iter().chain(rest.iter().map(|value| value * value)).sum()
}

/// `silu(gate) * up`, where each row of `x` is `width` gates and then `width` ups.
pub fn silu_gate(x: &[f32], width: usize, out: &mut [f32]) {
    silu_gate_on(Isa::best(), x, width, out);
}

fn silu_gate_on(isa: Isa, x: &[f32], width: usize, out: &mut [f32]) {
    assert!(width > 0 && out.len().is_multiple_of(width), "{} values are not rows of {width}", out.len());
    assert_eq!(x.len(), 2 * out.len(), "the input is not twice the output");
    pool::run_chunks(out, task_rows(width) * width, |start, out| {
        for (x, out) in x[2 * start..].chunks_exact(2 * width).zip(out.chunks_exact_mut(width)) {
            isa.run(SiluGate { gate: &x[..width], up: &x[width..], out });
        }
    });
}

struct SiluGate<'a> {
    gate: &'a [f32],
    up: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for SiluGate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let ((gates, last_gates), (ups, last_ups)) = (self.gate.as_chunks(), self.up.as_chunks());
        let (outs, last_outs) = self.out.as_chunks_mut();
        for ((gate, up), out) in gates.iter().zip(ups).zip(outs) {
            *out = s.lanes(gated(s, s.load(gate), s.load(up)));
        }
        for ((&gate, &up), out) in last_gates.iter().zip(last_ups).zip(last_outs) {
            *out = s.lanes(gated(s, s.splat(gate), s.splat(up)))[0];
        }
    }
}

#[inline(always)]
fn gated<S: Simd>(s: S, gate: S::Floats, up: S::Floats) -> S::Floats {
    let decay = s.exp(s.mul(gate, s.splat(-1.0)));
    s.mul(s.div(gate, s.add(decay, s.splat(1.0))), up)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, isas, noise};

    const SHAPES: [(usize, usize); 5] = [(0, 4), (1, 1), (3, 7), (2, 576), (70, 501)];

    #[test]
    fn rms_norm_matches_f64() {
        for (rows, width) in SHAPES {
            let (x, weight) = (noise(rows * width, 1), noise(width, 2));
            let mut out = vec![f32::NAN; x.len()];
            rms_norm(&x, &weight, 0.25, &mut out);
            for (x, out) in x.chunks(width).zip(out.chunks(width)) {
                let mean = x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
                for i in 0..width {
                    let expected = f64::from(x[i]) * f64::from(weight[i]) / (mean + 0.25).sqrt();
                    assert_close(out[i], expected, 1e-6 * expected.abs(), (rows, width));
                }
            }
        }
    }

    #[test]
    fn silu_gate_matches_f64() {
        for isa in isas() {
            for ((rows, width), size) in SHAPES.into_iter().flat_map(|shape| [(shape, 3.0), (shape, 90.0)]) {
                let x: Vec<f32> = noise(2 * rows * width, 3).iter().map(|x| x * size).collect();
                let mut out = vec![f32::NAN; rows * width];
                silu_gate_on(isa, &x, width, &mut out);
                for (x, out) in x.chunks(2 * width).zip(out.chunks(width)) {
                    for i in 0..width {
                        let (gate, up) = (f64::from(x[i]), f64::from(x[width + i]));
                        let expected = gate / (1.0 + (-gate).exp()) * up;
                        assert_close(out[i], expected, 1e-6 * expected.abs() + 1e-30, (isa, gate));
                    }
                }
            }
        }
    }

    #[test]
    fn non_finite_values_stay_so() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut out = [0.0; 2];
            rms_norm(&[bad, 1.0], &[1.0, 1.0], 1e-5, &mut out);
            assert!(!out[0].is_finite());
            for isa in isas() {
                silu_gate_on(isa, &[bad, 1.0, 1.0, bad], 2, &mut out);
                assert!(out.iter().all(|value| !value.is_finite()), "{isa:?} {bad}");
            }
        }
    }
}

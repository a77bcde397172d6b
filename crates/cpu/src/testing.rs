//! What the unit tests share.

use std::fmt::Debug;

use portfire_core::{DType, RawTensor};

use crate::simd::Isa;

pub fn isas() -> Vec<Isa> {
    Isa::all().collect()
}

/// Values of about unit size.
pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    RawTensor::random(DType::F32, 1, len, seed).to_f32()
}

#[track_caller]
pub fn assert_close(actual: f32, expected: f64, tolerance: f64, case: impl Debug) {
    let error = (f64::from(actual) - expected).abs();
    assert!(error <= tolerance, "{actual} is not within {tolerance:e} of {expected}: {case:?}");
}

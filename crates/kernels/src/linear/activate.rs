//! The activations that are fused into products.

use std::f32::consts::{FRAC_1_SQRT_2, PI};

use cubecl::prelude::*;
use portfire_core::Activation;

#[cube]
pub fn activate<N: Size>(x: Vector<f32, N>, #[comptime] activation: Activation) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    match activation {
        Activation::Silu => x * sigmoid(x),
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Activation::GeluTanh => {
            let slope = Vector::new(comptime!(2.0 * (2.0 / PI).sqrt()));
            x * sigmoid(slope * x * (one + Vector::new(0.044_715f32) * x * x))
        }
        Activation::Gelu => Vector::new(0.5f32) * x * (one + (x * Vector::new(FRAC_1_SQRT_2)).erf()),
        _ => unreachable!("every activation has a kernel"),
    }
}

/// With no division, whose branches would keep a unit's values from being worked on together.
#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let root = (Vector::new(1.0f32) + (-x).exp()).inverse_sqrt();
    root * root
}

//! The hub's quantised safetensors: AWQ, GPTQ, FP8 and `compressed-tensors`. In each, a weight is
//! `scale * (code - zero)`, and a rectangle of weights shares the scale and the zero.

mod field;
mod matrix;

pub(crate) use field::{Axis, Entry, Field};
pub(crate) use matrix::Quantized;

#[derive(Debug)]
pub(crate) struct Fields {
    /// `[outputs, inputs]`.
    pub shape: [usize; 2],
    pub codes: Field,
    pub scales: Field,
    pub zeros: Option<Field>,
    /// Each column's, where the columns were grouped in another order.
    pub groups: Option<Field>,
    /// Whether each zero is said to be the middle code.
    pub is_centred: bool,
}

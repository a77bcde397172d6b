//! Products in which each head has its own matrix.

use portfire_formats::{DType, RawTensor};

use super::matmuls::{HALF, INT8};
use super::{Case, dot, error, noise, tensor, widen};
use crate::Placement;
use crate::ops::HeadMatrices;

const HEADS: usize = 3;
/// Values before each head's own.
const SKIP: usize = 8;

pub fn cases() -> Vec<Case> {
    let case = |(dtype, rows, columns): (DType, usize, usize)| {
        let name = format!("{HEADS} heads' matrices, {dtype} {rows}×{columns}");
        Case::new(name, if dtype.is_quantized() { INT8 } else { HALF }, move |placement| {
            [2, 3, 37]
                .map(|tokens| product(placement, dtype, [rows, columns], tokens))
                .into_iter()
                .fold(0.0, f64::max)
        })
    };
    [(DType::F16, 203, 75), (DType::Q8_0, 416, 96)].map(case).into()
}

fn product(placement: &Placement, dtype: DType, [rows, columns]: [usize; 2], tokens: usize) -> f64 {
    let flat = RawTensor::random(dtype, HEADS * rows, columns, 4);
    let stack = RawTensor::new(dtype, vec![HEADS, rows, columns], flat.bytes().into());
    let (weights, x) = (widen(&flat.to_f32()), noise(tokens * HEADS * (SKIP + columns), 5));
    let (wide, matrices) = (widen(&x), weights.chunks(rows * columns).cycle());
    let want = wide
        .chunks(SKIP + columns)
        .zip(matrices)
        .flat_map(|(x, own)| own.chunks(columns).map(move |row| dot(&x[SKIP..], row)));
    let got = HeadMatrices::new(placement, &stack)
        .matmul(tensor(&x, [tokens, HEADS * (SKIP + columns)], placement), SKIP);
    error(got, &Vec::from_iter(want))
}

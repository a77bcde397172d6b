//! Products, with what is fused into them, and embedding lookup.

use burn::tensor::{Int, Tensor};
use portfire_formats::{DType, RawTensor};

use super::{Case, dot, error, noise, tensor, widen};
use crate::Placement;
use crate::ops::{self, Before, Matrix};
use crate::placement::Runs;

const EPSILON: f32 = 0.01;
/// Activations of 8 bits are off by about 0.5% each; the worst of many sums, by five times that.
const INT8: f64 = 0.04;
/// Both operands may be rounded to 11 bits.
const HALF: f64 = 0.004;
const SINGLE: f64 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fusion {
    Bare,
    NormAndBias,
    GateAndResidual,
}

pub fn cases(placement: &Placement) -> Vec<Case> {
    use Fusion::*;
    let is_on_card = !matches!(placement.runs, Runs::Plain | Runs::Cpu);
    let mut cases = Vec::new();
    let mut product = |parts: &[(DType, usize)], columns: usize, tokens: usize, fusion| {
        let is_int8 = parts.iter().any(|part| part.0.is_quantized()) && !(is_on_card && tokens > 4);
        let types: Vec<String> =
            parts.iter().map(|(dtype, rows)| format!("{dtype} {rows}×{columns}")).collect();
        let name = format!("product, {}, {tokens} tokens, {fusion:?}", types.join(" + "));
        let parts = parts.to_vec();
        let run = move |placement: &Placement| product_error(placement, &parts, columns, tokens, fusion);
        cases.push(Case::new(name, if is_int8 { INT8 } else { HALF }, run));
    };
    // A card holds every dense type as F16.
    let types =
        DType::ALL.into_iter().filter(|dtype| !is_on_card || !matches!(dtype, DType::F32 | DType::BF16));
    let ragged = |dtype: DType| match dtype.block_len() {
        1 => 203,
        32 => 416,
        _ => 768,
    };
    for dtype in types.clone() {
        for (tokens, fusion) in [(1, NormAndBias), (3, GateAndResidual), (37, Bare), (150, GateAndResidual)] {
            product(&[(dtype, 141)], ragged(dtype), tokens, fusion);
        }
    }
    for (dtype, tokens) in
        [(DType::Q4_0, 1), (DType::Q6K, 2), (DType::F16, 1), (DType::Q4_0, 9), (DType::F16, 70)]
    {
        product(&[(dtype, 37)], 5376, tokens, NormAndBias);
    }
    for tokens in [1, 37] {
        product(
            &[(DType::Q4K, 40), (DType::Q4K, 9), (DType::Q6K, 21), (DType::F16, 6)],
            768,
            tokens,
            NormAndBias,
        );
    }
    for dtype in types {
        cases.push(Case::new(format!("embedding, {dtype}"), SINGLE, move |placement| {
            lookup_error(placement, dtype, ragged(dtype))
        }));
    }
    for (name, fusion, width) in [("RMSNorm", NormAndBias, 2052), ("SiLU gate", GateAndResidual, 203)] {
        cases.push(Case::new(format!("{name}, {width} wide"), SINGLE, move |placement| {
            let input = Input::new(placement, 5, width, fusion);
            error(
                ops::transform(input.x.clone(), input.before(), matches!(placement.runs, Runs::Plain)),
                &input.transformed,
            )
        }));
    }
    cases
}

struct Input {
    x: Tensor<2>,
    norm_weight: Tensor<1>,
    fusion: Fusion,
    transformed: Vec<f64>,
}

impl Input {
    fn new(placement: &Placement, tokens: usize, width: usize, fusion: Fusion) -> Self {
        let stored = if fusion == Fusion::GateAndResidual { 2 * width } else { width };
        let (x, weight) = (noise(tokens * stored, 1), noise(width, 2));
        let value = |row: &[f64], rms: f64, i: usize| match fusion {
            Fusion::Bare => row[i],
            Fusion::NormAndBias => row[i] / rms * f64::from(weight[i]),
            Fusion::GateAndResidual => row[i] / (1.0 + (-row[i]).exp()) * row[width + i],
        };
        let mut transformed = Vec::new();
        for row in widen(&x).chunks(stored) {
            let rms = (dot(row, row) / width as f64 + f64::from(EPSILON)).sqrt();
            transformed.extend((0..width).map(|i| value(row, rms, i)));
        }
        let (x, norm_weight) = (tensor(&x, [tokens, stored], placement), tensor(&weight, [width], placement));
        Self { x, norm_weight, fusion, transformed }
    }

    fn before(&self) -> Before<'_> {
        match self.fusion {
            Fusion::Bare => Before::Nothing,
            Fusion::NormAndBias => Before::RmsNorm(&self.norm_weight, EPSILON),
            Fusion::GateAndResidual => Before::SiluGate,
        }
    }
}

fn product_error(
    placement: &Placement,
    parts: &[(DType, usize)],
    columns: usize,
    tokens: usize,
    fusion: Fusion,
) -> f64 {
    let random = |(seed, &(dtype, rows))| RawTensor::random(dtype, rows, columns, seed);
    let tensors: Vec<RawTensor> = (10..).zip(parts).map(random).collect();
    let weights: Vec<f64> = tensors.iter().flat_map(|tensor| widen(&tensor.to_f32())).collect();
    let (rows, input) = (weights.len() / columns, Input::new(placement, tokens, columns, fusion));
    // As large as the product, so that a fault in either shows.
    let addend: Vec<f32> =
        noise(tokens * rows, 3).iter().map(|value| value * (columns as f32).sqrt() / 2.0).collect();

    let want = |at: usize| {
        let (token, row) = (at / rows, at % rows);
        let product =
            dot(&input.transformed[token * columns..][..columns], &weights[row * columns..][..columns]);
        match fusion {
            Fusion::Bare => product,
            Fusion::NormAndBias => product + f64::from(addend[row]),
            Fusion::GateAndResidual => product + f64::from(addend[at]),
        }
    };
    let bias = (fusion == Fusion::NormAndBias).then(|| tensor(&addend[..rows], [rows], placement));
    let residual = (fusion == Fusion::GateAndResidual).then(|| tensor(&addend, [tokens, rows], placement));
    let got =
        ops::product(input.x.clone(), input.before(), &Matrix::new(placement, &tensors), bias, residual);
    error(got, &(0..tokens * rows).map(want).collect::<Vec<_>>())
}

fn lookup_error(placement: &Placement, dtype: DType, columns: usize) -> f64 {
    let (table, ids) = (RawTensor::random(dtype, 50, columns, 4), [49, 0, 17, 17, 3]);
    let values = widen(&table.to_f32());
    let want: Vec<f64> =
        ids.iter().flat_map(|&id| &values[id as usize * columns..][..columns]).copied().collect();
    error(
        ops::lookup(Tensor::<1, Int>::from_ints(ids, &placement.device), &Matrix::new(placement, &[table])),
        &want,
    )
}

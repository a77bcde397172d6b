//! Products, with what is fused into them, and embedding lookup.

use burn::tensor::{Int, Tensor, TensorData};
use portfire_formats::{DType, RawTensor};

use super::input::{Fusion, Input};
use super::{Case, dot, error, noise, tensor, widen};
use crate::ops::{self, Matrix};
use crate::{Activation, Kernels, Placement};

/// Activations of 8 bits are off by about 0.5% each; the worst of many sums, by five times that.
pub const INT8: f64 = 0.04;
/// Both operands may be rounded to 11 bits.
pub const HALF: f64 = 0.004;
const SINGLE: f64 = 1e-5;

pub fn cases(placement: &Placement) -> Vec<Case> {
    use Fusion::*;
    let is_on_card = placement.is_on_card();
    let mut cases = Vec::new();
    let mut matmul = |parts: &[(DType, usize)], columns, tokens, fusion| {
        cases.push(case(placement, parts, columns, tokens, fusion));
    };
    // An output layer with more rows than one launch covers, where grids are short.
    #[cfg(feature = "gpu")]
    if let Some(hardware) = placement.gpu().map(|gpu| &gpu.client.properties().hardware)
        && hardware.max_cube_count.0 < 1 << 16
    {
        matmul(&[(DType::F16, (128 << 16) / hardware.plane_size_min.clamp(1, 32) as usize)], 32, 1, Bare);
    }
    // A card holds every dense type as F16.
    let types =
        DType::ALL.into_iter().filter(|dtype| !is_on_card || !matches!(dtype, DType::F32 | DType::BF16));
    let ragged = |dtype: DType| match dtype.block_len() {
        1 => 203,
        32 => 416,
        _ => 768,
    };
    for dtype in types.clone() {
        let all = [(1, NormAndBias), (37, Bare), (2, GateAndResidual), (11, Bare), (150, GateAndResidual)];
        for &(tokens, fusion) in &all[..if dtype.is_like_an_earlier_one() { 2 } else { all.len() }] {
            matmul(&[(dtype, 141)], ragged(dtype), tokens, fusion);
        }
    }
    for (dtype, tokens) in [
        (DType::Q4_0, 1),
        (DType::Q6K, 2),
        (DType::Q6K, 3),
        (DType::F16, 1),
        (DType::Q4_0, 9),
        (DType::F16, 70),
    ] {
        matmul(&[(dtype, 37)], 5376, tokens, NormAndBias);
    }
    // Too many rows for the narrow product.
    matmul(&[(DType::F16, 530)], 2100, 1, NormAndBias);
    // More rows than a grid of resident cubes takes at once, and more tokens than any one tile.
    for (rows, columns, tokens) in [(40_003, 32, 1), (17_003, 32, 7), (203, 1024, 300)] {
        matmul(&[(DType::Q4_0, rows)], columns, tokens, GeluAndResidual);
    }
    for tokens in [1, 6, 37] {
        matmul(
            &[(DType::Q4K, 40), (DType::Q4K, 9), (DType::Q6K, 21), (DType::F16, 6)],
            768,
            tokens,
            NormAndBias,
        );
    }
    for (dtype, columns, tokens, fusion) in [
        (DType::F16, 203, 2, LayerNormAndBias),
        (DType::F16, 416, 37, GeluAndResidual),
        (DType::F16, 416, 37, Relu),
        (DType::Q4_0, 416, 1, LargeGate),
        (DType::Q4_0, 5376, 37, LargeGate),
        (DType::Q4_0, 416, 37, Tiny),
    ] {
        matmul(&[(dtype, 37)], columns, tokens, fusion);
    }
    if placement.kernels() == Kernels::Fused {
        let shapes = [(DType::Q4K, 768, 1), (DType::F16, 203, 1), (DType::Q4K, 768, 3), (DType::Q4K, 768, 9)];
        for (dtype, columns, tokens) in
            shapes.into_iter().chain([(DType::Q4_0, 256, 37), (DType::Q4_0, 5376, 37)])
        {
            let name = format!("gated product, {dtype} {}×{columns}, {tokens} tokens", 2 * INNER);
            let run = move |placement: &Placement| gated_error(placement, dtype, columns, tokens);
            cases.push(
                Case::new(name, tolerance(placement, &[(dtype, INNER)], tokens), run).tiled(tokens > 16),
            );
        }
    }
    for dtype in types {
        cases.push(Case::new(format!("embedding, {dtype}"), SINGLE, move |placement| {
            lookup_error(placement, dtype, ragged(dtype))
        }));
    }
    for (name, fusion, width) in [
        ("RMSNorm", NormAndBias, 2052),
        ("LayerNorm", LayerNormAndBias, 203),
        ("SiLU gate", GateAndResidual, 203),
        ("GELU", GeluAndResidual, 416),
    ] {
        let run = move |placement: &Placement| transform_error(placement, width, fusion);
        cases.push(Case::new(format!("{name} and residual, {width} wide"), SINGLE, run));
    }
    for widths in [[1030, 75], [2052, 76]] {
        let name = format!("RMSNorm of runs of {widths:?} columns");
        cases.push(Case::new(name, SINGLE, move |placement| runs_error(placement, widths)));
    }
    for gates in [1, 5, 300] {
        let name = format!("{gates} sigmoid gates on a row of 300");
        cases.push(Case::new(name, SINGLE, move |placement| sigmoid_error(placement, gates)));
    }
    cases.push(Case::new("columns picked from three rows".into(), 0.0, columns_error));
    cases.push(Case::new("Burn's own product of f32".into(), SINGLE, matmul_error));
    cases
}

pub fn case(
    placement: &Placement,
    parts: &[(DType, usize)],
    columns: usize,
    tokens: usize,
    fusion: Fusion,
) -> Case {
    let types: Vec<String> = parts.iter().map(|(dtype, rows)| format!("{dtype} {rows}×{columns}")).collect();
    let name = format!("product, {}, {tokens} tokens, {fusion:?}", types.join(" + "));
    let (tolerance, parts) = (tolerance(placement, parts, tokens), parts.to_vec());
    let run = move |placement: &Placement| matmul_case_error(placement, &parts, columns, tokens, fusion);
    Case::new(name, tolerance, run).tiled(tokens > 16)
}

fn tolerance(placement: &Placement, parts: &[(DType, usize)], tokens: usize) -> f64 {
    #[cfg(feature = "gpu")]
    if placement.gpu().is_some_and(|gpu| tokens > gpu.tuning.vector_tokens) {
        return HALF;
    }
    let _ = (placement, tokens);
    if parts.iter().any(|part| part.0.is_quantized()) { INT8 } else { HALF }
}

/// Of a gated product.
const INNER: usize = 75;

/// In units of the error of one product: a gate multiplies the error of each of two by the other.
fn gated_error(placement: &Placement, dtype: DType, columns: usize, tokens: usize) -> f64 {
    let matrix = RawTensor::random(dtype, 2 * INNER, columns, 10);
    let (weights, input) =
        (widen(&matrix.to_f32()), Input::new(placement, tokens, columns, Fusion::NormAndBias));
    let products = |token| weights.chunks(columns).map(move |row| dot(token, row));
    let joined: Vec<f64> = input.transformed.chunks(columns).flat_map(products).collect();
    let pairs = joined.chunks(2 * INNER).flat_map(|row| row[..INNER].iter().zip(&row[INNER..]));
    let got =
        ops::gated(input.x.clone(), input.before(), &Matrix::new(placement, &[matrix]), Activation::Silu);
    assert_eq!(got.dims(), [tokens, INNER]);
    let size = (dot(&joined, &joined) / joined.len() as f64).sqrt();
    let difference = |(got, (gate, up)): (f32, (&f64, &f64))| {
        let difference = (f64::from(got) - gate / (1.0 + (-gate).exp()) * up).abs();
        if got.is_nan() { f64::INFINITY } else { difference / (size * (gate.abs() + up.abs())) }
    };
    got.into_data().iter().zip(pairs).map(difference).fold(0.0, f64::max)
}

fn runs_error(placement: &Placement, widths: [usize; 2]) -> f64 {
    let norms = [(widths[0], 0.01f32), (widths[1], 0.2)];
    let (shape, weights) = ([3, 2700], norms.map(|(width, _)| noise(width, width as u64)));
    let x = noise(shape[0] * shape[1], 1);
    let mut want = widen(&x);
    for mut rest in want.chunks_mut(shape[1]) {
        for (weight, (width, epsilon)) in weights.iter().zip(norms) {
            let run = rest.split_off_mut(..width).expect("the runs fit a row");
            let rms = (dot(run, run) / width as f64 + f64::from(epsilon)).sqrt();
            run.iter_mut().zip(weight).for_each(|(value, &weight)| *value *= f64::from(weight) / rms);
        }
    }
    let weights = weights.map(|weight| tensor(&weight, [weight.len()], placement));
    let runs = [0, 1].map(|run| (&weights[run], norms[run].1));
    error(ops::norm_runs(tensor(&x, shape, placement), &runs, placement.kernels()), &want)
}

/// With a residual only where there is one gate.
fn sigmoid_error(placement: &Placement, gates: usize) -> f64 {
    let (x, logits, residual) = (noise(900, 1), noise(3 * gates, 2), (gates == 1).then(|| noise(900, 3)));
    let gated = |at: usize| {
        let addend = residual.as_ref().map_or(0.0, |residual| f64::from(residual[at]));
        f64::from(x[at]) / (1.0 + f64::from(-logits[at / (300 / gates)]).exp()) + addend
    };
    let want: Vec<f64> = (0..900).map(gated).collect();
    let rows = |values: &[f32]| tensor(values, [3, values.len() / 3], placement);
    error(
        ops::sigmoid_gate(rows(&x), rows(&logits), residual.as_deref().map(rows), placement.kernels()),
        &want,
    )
}

fn columns_error(placement: &Placement) -> f64 {
    const ROWS: usize = 3;
    let sources = [(5, 1), (300, 2), (12, 3)].map(|(width, seed)| (noise(ROWS * width, seed), width));
    let columns = Vec::from_iter((0..400).map(|at| at * 7 % 317));
    let picked = |row: usize| {
        let joined = Vec::from_iter(sources.iter().flat_map(|(all, width)| &all[row * width..][..*width]));
        columns.iter().map(move |&column| f64::from(*joined[column as usize]))
    };
    let list = Tensor::from_data(
        TensorData::new(columns.clone(), [400]),
        (&placement.device, burn::tensor::DType::I32),
    );
    let tensors = sources.each_ref().map(|(all, width)| tensor(all, [ROWS, *width], placement));
    error(ops::pick_columns(tensors, &list, placement.kernels()), &Vec::from_iter((0..ROWS).flat_map(picked)))
}

/// As a model calls it between its layers. With TF32 it would be off by about 1e-3.
fn matmul_error(placement: &Placement) -> f64 {
    const SIZE: usize = 64;
    let factors = [1, 2].map(|seed| noise(SIZE * SIZE, seed));
    let [left, right] = factors.each_ref().map(|values| widen(values));
    let want: Vec<f64> =
        left.chunks(SIZE).flat_map(|row| right.chunks(SIZE).map(|other| dot(row, other))).collect();
    let [left, right] = factors.map(|values| tensor(&values, [SIZE, SIZE], placement));
    error(left.matmul(right.transpose()), &want)
}

fn transform_error(placement: &Placement, width: usize, fusion: Fusion) -> f64 {
    const TOKENS: usize = 5;
    let (input, residual) = (Input::new(placement, TOKENS, width, fusion), noise(TOKENS * width, 4));
    let want: Vec<f64> =
        input.transformed.iter().zip(widen(&residual)).map(|(value, addend)| value + addend).collect();
    let residual = Some(tensor(&residual, [TOKENS, width], placement));
    error(ops::transform(input.x.clone(), input.before(), residual, placement.kernels()), &want)
}

fn matmul_case_error(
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
        let matmul =
            dot(&input.transformed[token * columns..][..columns], &weights[row * columns..][..columns]);
        match fusion {
            Fusion::Bare | Fusion::Relu | Fusion::LargeGate | Fusion::Tiny => matmul,
            Fusion::NormAndBias | Fusion::LayerNormAndBias => matmul + f64::from(addend[row]),
            Fusion::GateAndResidual | Fusion::GeluAndResidual => matmul + f64::from(addend[at]),
        }
    };
    let bias = matches!(fusion, Fusion::NormAndBias | Fusion::LayerNormAndBias)
        .then(|| tensor(&addend[..rows], [rows], placement));
    let residual = matches!(fusion, Fusion::GateAndResidual | Fusion::GeluAndResidual)
        .then(|| tensor(&addend, [tokens, rows], placement));
    let got = ops::matmul(input.x.clone(), input.before(), &Matrix::new(placement, &tensors), bias, residual);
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

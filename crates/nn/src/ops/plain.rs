//! The plain twins: what each fused operation means, in Burn's own operations.

use std::f32::consts::PI;

use burn::tensor::activation::{gelu, sigmoid, silu, softmax};
use burn::tensor::{Device, Int, Tensor, TensorData};
use portfire_formats::RawTensor;
use portfire_sched::{Batch, PAGE, Span};

use super::{Before, HeadNorms, matmul_f32};
use crate::cache::Layer;
use crate::{Activation, AttentionShape, ExpertsShape};

pub fn transform(x: Tensor<2>, before: Before) -> Tensor<2> {
    match before {
        Before::Nothing => x,
        Before::RmsNorm(weight, epsilon) => rms_norm(x, weight, epsilon),
        Before::LayerNorm(weight, bias, epsilon) => {
            rms_norm(x.clone() - x.mean_dim(1), weight, epsilon) + bias.clone().unsqueeze()
        }
        Before::Activate(activation) => activate(x, activation),
        Before::Gate { activation, .. } => {
            let width = x.dims()[1] / 2;
            activate(x.clone().narrow(1, 0, width), activation) * x.narrow(1, width, width)
        }
    }
}

fn rms_norm<const D: usize>(x: Tensor<D>, weight: &Tensor<1>, epsilon: f32) -> Tensor<D> {
    let rms = ((x.clone() * x.clone()).mean_dim(D - 1) + epsilon).sqrt();
    x / rms * weight.clone().unsqueeze()
}

fn activate(x: Tensor<2>, activation: Activation) -> Tensor<2> {
    match activation {
        Activation::Silu => silu(x),
        Activation::Gelu => gelu(x),
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Activation::GeluTanh => {
            let cubic = x.clone() * (x.clone() * x.clone() * 0.044_715 + 1.0);
            x * sigmoid(cubic * (2.0 * (2.0 / PI).sqrt()))
        }
        _ => unreachable!("every activation has a twin"),
    }
}

pub fn product(
    x: Tensor<2>,
    before: Before,
    weights: &Tensor<2>,
    bias: Option<Tensor<1>>,
    residual: Option<Tensor<2>>,
) -> Tensor<2> {
    let product = matmul_f32(transform(x, before), weights.clone().transpose());
    bias.map(Tensor::unsqueeze).into_iter().chain(residual).fold(product, |sum, addend| sum + addend)
}

/// The rows of `tensors`, as f32.
pub fn stack(tensors: &[RawTensor], device: &Device) -> Tensor<2> {
    let shape = [tensors.iter().map(RawTensor::rows).sum(), tensors[0].columns()];
    let values = tensors.iter().map(RawTensor::to_f32).collect::<Vec<_>>().concat();
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// Runs every expert on every token, and gives most of them a weight of zero.
pub fn mix(x: Tensor<2>, logits: Tensor<2>, experts: &[[Tensor<2>; 2]], shape: &ExpertsShape) -> Tensor<2> {
    let numbers =
        Tensor::<1, Int>::arange(0..shape.count as i64, &x.device()).unsqueeze::<2>().expand(logits.dims());
    let mut rest = logits.clone();
    for _ in 0..shape.active {
        rest = rest.clone().mask_fill(numbers.clone().equal(rest.argmax(1).expand(logits.dims())), f32::MIN);
    }
    let shares = softmax(logits, 1).mask_fill(rest.greater_elem(f32::MIN), 0.0);
    let weights = if shape.normalizes { shares.clone() / shares.sum_dim(1) } else { shares } * shape.scale;

    let gate = Before::Gate { activation: shape.activation, is_large: false };
    experts.iter().enumerate().fold(x.zeros_like(), |sum, (number, [up, down])| {
        let output = product(matmul_f32(x.clone(), up.clone().transpose()), gate, down, None, None);
        sum + output * weights.clone().narrow(1, number, 1)
    })
}

/// Pages of `[slot, key heads then value heads, dim]`, each made when it is first written.
pub struct PlainCache {
    pages: Vec<Option<Tensor<3>>>,
}

impl PlainCache {
    pub fn new(pages: usize) -> Self {
        Self { pages: vec![None; pages] }
    }

    /// Stores the keys and values of the positions from `start` on.
    pub fn store(&mut self, start: usize, pages: &[u32], fresh: Tensor<3>) {
        let [tokens, heads, dim] = fresh.dims();
        for (index, &page) in pages[..(start + tokens).div_ceil(PAGE)].iter().enumerate().skip(start / PAGE) {
            let (from, to) = (start.max(index * PAGE), (start + tokens).min((index + 1) * PAGE));
            let page = &mut self.pages[page as usize];
            let old = page.take().unwrap_or_else(|| Tensor::zeros([PAGE, heads, dim], &fresh.device()));
            let rows = fresh.clone().narrow(0, from - start, to - from);
            *page = Some(old.slice_assign(from % PAGE..to - index * PAGE, rows));
        }
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        self.pages[to as usize] = self.pages[from as usize].clone();
    }

    fn read(&self, pages: &[u32], length: usize) -> Tensor<3> {
        let pages = pages.iter().filter_map(|&page| self.pages[page as usize].clone());
        Tensor::cat(pages.collect(), 0).narrow(0, 0, length)
    }
}

pub fn attend(
    joined: Tensor<2>,
    norms: Option<&HeadNorms>,
    layer: &Layer,
    cache: &mut PlainCache,
    batch: &Batch,
) -> Tensor<2> {
    let shape = &layer.shape;
    let (heads, kv_heads, dim) = (shape.query_heads, shape.key_value_heads, shape.head_dim);
    let mut first_row = 0;
    let outputs = batch.spans.iter().map(|span| {
        let tokens = span.tokens.len();
        let rows = joined.clone().narrow(0, first_row, tokens).reshape([tokens, joined.dims()[1] / dim, dim]);
        first_row += tokens;
        let prepare = |first, count, norm: Option<(&Tensor<1>, f32)>| {
            let x = rows.clone().narrow(1, first, count);
            rotate(norm.into_iter().fold(x, |x, (weight, epsilon)| rms_norm(x, weight, epsilon)), span, shape)
        };
        let queries = prepare(0, heads, norms.map(|norms| (&norms.query, norms.epsilon)));
        let (pages, length) = (layer.pages(span), shape.source.unwrap_or(span.end()));
        if shape.source.is_none() {
            let keys = prepare(heads, kv_heads, norms.map(|norms| (&norms.key, norms.epsilon)));
            cache.store(
                span.start,
                &pages,
                Tensor::cat(vec![keys, rows.narrow(1, heads + kv_heads, kv_heads)], 1),
            );
        }
        let cached = cache.read(&pages, length).swap_dims(0, 1);
        let (keys, values) = (cached.clone().narrow(0, 0, kv_heads), cached.narrow(0, kv_heads, kv_heads));

        let queries = queries.swap_dims(0, 1).reshape([kv_heads, heads / kv_heads * tokens, dim]);
        let mut scores =
            (matmul_f32(queries, keys.transpose()) * shape.scale).reshape([heads, tokens, length]);
        if let Some(cap) = shape.soft_cap {
            scores = (scores / cap).tanh() * cap;
        }
        if shape.is_causal {
            scores = scores + mask(span, shape.window, &joined.device());
        }
        let weights = softmax(scores, 2);
        let mixed = matmul_f32(weights.reshape([kv_heads, heads / kv_heads * tokens, length]), values);
        mixed.reshape([heads, tokens, dim]).swap_dims(0, 1).reshape([tokens, heads * dim])
    });
    Tensor::cat(outputs.collect(), 0)
}

/// With `n` frequencies, value `i` of each head turns with value `i + n`. Those past `2n` stay.
fn rotate(x: Tensor<3>, span: &Span, shape: &AttentionShape) -> Tensor<3> {
    let frequencies = shape.frequencies(span.is_long);
    let half = frequencies.len();
    if half == 0 {
        return x;
    }
    let [cos, sin] = [f64::cos, f64::sin].map(|wave| {
        let row = |position: usize| {
            frequencies
                .iter()
                .map(move |frequency| wave(position as f64 * frequency) as f32 * shape.rotary.factor)
        };
        let values: Vec<f32> = (span.start..span.end()).flat_map(row).collect();
        Tensor::<3>::from_data(TensorData::new(values, [span.tokens.len(), 1, half]), &x.device())
    });
    let (first, second) = (x.clone().narrow(2, 0, half), x.clone().narrow(2, half, half));
    let mut parts =
        vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
    parts.extend((2 * half < shape.head_dim).then(|| x.narrow(2, 2 * half, shape.head_dim - 2 * half)));
    Tensor::cat(parts, 2)
}

/// Zero where a query may see a key, and very low elsewhere.
fn mask(span: &Span, window: Option<usize>, device: &Device) -> Tensor<3> {
    let positions = |from: usize| Tensor::<1, Int>::arange(from as i64..span.end() as i64, device).float();
    let age =
        positions(span.start).reshape([1, span.tokens.len(), 1]) - positions(0).reshape([1, 1, span.end()]);
    let oldest = window.unwrap_or(span.end()).min(span.end()) as f32 - 1.0;
    (age.clone() - age.clamp(0.0, oldest)).abs() * -1e30
}

//! Mixtures of experts: on their device, and in a store that holds only some of them.

use std::sync::Arc;

use burn::tensor::Tensor;
use portfire_core::{DType, Deferred, RawTensor};
use portfire_devices::Card;
use portfire_layout::{ExpertForm, StoredExpert};

use super::input::{Fusion, Input};
use super::matmuls::{HALF, INT8};
use super::{Case, dot, error, noise, tensor, widen};
use crate::ops::{self, ExpertBiases, ExpertWeights, Matrix, Mixture, PerExpert};
use crate::{Activation, ExpertLayer, ExpertsShape, Misses, Offload, Placement, Stage};

struct Layers {
    form: ExpertForm,
    shape: ExpertsShape,
    /// A store's slots, and what it does for a miss.
    store: Option<(usize, Misses)>,
}

const LAYERS: usize = 2;

impl Layers {
    fn new(dtypes: [DType; 3], count: usize, active: usize) -> Self {
        let [width, inner] = match dtypes.map(DType::block_len).into_iter().max() {
            Some(1) => [203, 75],
            Some(32) => [416, 96],
            _ => [768, 256],
        };
        let shape = ExpertsShape { scale: 0.01, ..ExpertsShape::new(count, active, inner, Activation::Silu) };
        Self { form: ExpertForm { dtypes, width, inner }, shape, store: None }
    }

    fn stored(&self, layer: usize, expert: usize) -> StoredExpert {
        let ExpertForm { dtypes, width, inner } = self.form;
        [0, 1, 2].map(|matrix| -> Deferred {
            let (rows, columns) = if matrix < 2 { (inner, width) } else { (width, inner) };
            let seed = 3 * (LAYERS * expert + layer) + matrix;
            Arc::new(move || Ok(RawTensor::random(dtypes[matrix], rows, columns, seed as u64)))
        })
    }

    fn load(&self, placement: &Placement, card: &Card) -> (Stage, [ExpertWeights; LAYERS]) {
        let (form, &ExpertsShape { count, active, .. }) = (self.form, &self.shape);
        let size =
            |matrix: &Deferred| matrix().map(|m| Matrix::bytes(placement, m.dtype(), m.rows(), m.columns()));
        let bytes = self.stored(0, 0).iter().flat_map(size).sum();
        let layers =
            vec![ExpertLayer { block: None, form, count, active, bytes, is_addressable: true }; LAYERS];
        let offload = |(slots, misses)| Offload {
            card: card.clone(),
            layers,
            room: slots * bytes,
            misses,
            host_copies: 2,
        };
        let stage = Stage::new(placement.clone(), None, self.store.map(offload));
        let weights = std::array::from_fn(|layer| {
            let experts: Vec<_> = (0..count).map(|expert| self.stored(layer, expert)).collect();
            ExpertWeights::load(&stage, form, &experts, [0, experts.len()])
                .expect("random weights need no file")
        });
        (stage, weights)
    }

    fn preferences(&self) -> Option<Vec<f32>> {
        self.shape.is_sigmoid.then(|| noise(self.shape.count, 11).iter().map(|value| 0.1 * value).collect())
    }

    /// They go with the clamped gate.
    fn biases(&self) -> Option<[Vec<f32>; 2]> {
        let of = |width: usize| noise(self.shape.count * width, 12).iter().map(|value| 3.0 * value).collect();
        (self.shape.activation == Activation::ClampedSwiglu)
            .then(|| [2 * self.form.inner, self.form.width].map(of))
    }

    fn gated(&self, gate: f64, up: f64) -> f64 {
        match self.shape.activation {
            Activation::ClampedSwiglu => {
                gate.min(7.0) / (1.0 + (-1.702 * gate.min(7.0)).exp()) * (up.clamp(-7.0, 7.0) + 1.0)
            }
            _ => gate / (1.0 + (-gate).exp()) * up,
        }
    }

    /// The experts that a token uses, with their weights.
    fn choose(&self, logits: &[f32]) -> Vec<(usize, f64)> {
        let ExpertsShape { count, active, normalizes, is_sigmoid, scale, .. } = self.shape;
        let score = |logit: f64| if is_sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit.exp() };
        let mut shares: Vec<_> = widen(logits).into_iter().map(score).enumerate().collect();
        let preferences = self.preferences().map_or(vec![0.0; count], |own| widen(&own));
        shares.sort_by(|a, b| (b.1 + preferences[b.0]).total_cmp(&(a.1 + preferences[a.0])));
        let total: f64 = shares[..if normalizes { active } else { count }].iter().map(|share| share.1).sum();
        shares[..active].iter().map(|&(expert, share)| (expert, f64::from(scale) * share / total)).collect()
    }

    /// Adds the layer's output for the rows of `x` to `sums`.
    fn reference(&self, layer: usize, x: &[f64], logits: &[f32], sums: &mut [f64]) {
        let ExpertForm { width, inner, .. } = self.form;
        let choices: Vec<_> = logits.chunks(self.shape.count).map(|logits| self.choose(logits)).collect();
        let biases = self.biases();
        let bias = |which: usize, at: usize| biases.as_ref().map_or(0.0, |both| f64::from(both[which][at]));
        for expert in 0..self.shape.count {
            let [gate, up, down] =
                self.stored(layer, expert).map(|read| widen(&read().expect("it needs no file").to_f32()));
            for ((x, sums), choice) in x.chunks(width).zip(sums.chunks_mut(width)).zip(&choices) {
                let Some(&(_, weight)) = choice.iter().find(|chosen| chosen.0 == expert) else { continue };
                let row = |matrix: &[f64], at: usize, first: usize| {
                    dot(x, &matrix[at * width..][..width]) + bias(0, 2 * expert * inner + first + at)
                };
                let between =
                    Vec::from_iter((0..inner).map(|at| self.gated(row(&gate, at, 0), row(&up, at, inner))));
                for (at, (sum, row)) in sums.iter_mut().zip(down.chunks(inner)).enumerate() {
                    *sum += weight * (dot(&between, row) + bias(1, expert * width + at));
                }
            }
        }
    }

    /// Some logits are equal, and expert 1 is never chosen.
    fn logits(&self, tokens: usize, seed: u64) -> Vec<f32> {
        let coarse = |(at, logit): (usize, f32)| {
            if at % self.shape.count == 1 { -9.0 } else { (8.0 * logit + 20.0).round() / 8.0 }
        };
        noise(tokens * self.shape.count, seed).into_iter().enumerate().map(coarse).collect()
    }

    fn run(
        &self,
        placement: &Placement,
        weights: &ExpertWeights,
        input: &Input,
        logits: &[f32],
        residual: &[f32],
    ) -> Tensor<2> {
        let [tokens, width] = input.x.dims();
        let (logits, residual) = (
            tensor(logits, [tokens, self.shape.count], placement),
            tensor(residual, [tokens, width], placement),
        );
        let placed = |values: &Vec<f32>| tensor(values, [values.len()], placement);
        let biases =
            self.biases().map(|on_host| ExpertBiases { on_device: on_host.each_ref().map(placed), on_host });
        let each = &PerExpert { factors: None, preferences: self.preferences().as_ref().map(placed), biases };
        let mixture = Mixture { weights, shape: &self.shape, each, is_decode: tokens == 1 };
        weights.collect(ops::mix(input.x.clone(), input.before(), logits, &mixture, Some(residual)))
    }

    fn worst_step(&self, placement: &Placement, card: &Card, steps: &[usize]) -> f64 {
        let (layers, mut worst) = (self.load(placement, card).1, 0f64);
        let layers = &layers[..if self.store.is_some() { LAYERS } else { 1 }];
        for (seed, &tokens) in (0..).zip(steps) {
            let input = Input::new(placement, tokens, self.form.width, Fusion::NormAndBias);
            let logits = self.logits(tokens, seed);
            let residual: Vec<f32> =
                noise(tokens * self.form.width, 5).iter().map(|value| 5.0 * value).collect();
            // All are queued before any is read, so that one's copies overlap another's products.
            let outputs: Vec<_> =
                layers.iter().map(|layer| self.run(placement, layer, &input, &logits, &residual)).collect();
            for (layer, got) in outputs.into_iter().enumerate() {
                let mut want = widen(&residual);
                self.reference(layer, &input.transformed, &logits, &mut want);
                worst = worst.max(error(got, &want));
            }
        }
        worst
    }

    /// By how many the store's hits, or its misses, ever differ from those of a list in the order of use.
    fn miscounts(&self, placement: &Placement, card: &Card) -> f64 {
        let (stage, layers) = self.load(placement, card);
        let (device_map, slots) = (crate::DeviceMap::new(vec![stage]), self.store.map_or(0, |store| store.0));
        let (mut held, mut hits, mut misses, mut worst) = (Vec::new(), 0, 0, 0);
        for call in 0..60 {
            let (layer, tokens) = (call % LAYERS, 1 + call % 3);
            let (input, logits) = (
                Input::new(placement, tokens, self.form.width, Fusion::NormAndBias),
                self.logits(tokens, call as u64 % 19),
            );
            self.run(placement, &layers[layer], &input, &logits, &vec![0.0; tokens * self.form.width]);

            let chosen = logits.chunks(self.shape.count).flat_map(|logits| self.choose(logits));
            let wanted: std::collections::BTreeSet<_> = chosen.map(|(expert, _)| (layer, expert)).collect();
            let found = held.extract_if(.., |entry| wanted.contains(entry)).count() as u64;
            (hits, misses) = (hits + found, misses + wanted.len() as u64 - found);
            held.extend(wanted);
            held.drain(..held.len().saturating_sub(slots));

            let counts = device_map.expert_counts().expect("the counts can be read");
            worst = worst.max(counts.hits.abs_diff(hits)).max(counts.misses.abs_diff(misses));
        }
        assert!(hits > 20 && misses > 2 * slots as u64, "the trace must both hit and evict");
        worst as f64
    }
}

/// How many rules a store breaks that admits a third of its misses. Every call is for a new layer, so all its picks miss.
#[cfg(feature = "gpu")]
fn admission_faults(placement: &Placement) -> f64 {
    use portfire_kernels::{Demand, Lru, Routes};

    let gpu = placement.gpu().expect("only a card has a store");
    let (lru, mut layers) = (Lru::new(gpu, 64, 8), 0..);
    let logits = crate::buffer_of(tensor(&[8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0], [1, 8], placement));
    let mut copied = |active| {
        let routing = ExpertsShape::new(8, active, 32, Activation::Silu).routing();
        let routes = Routes::choose(gpu, &logits, 1, routing, 1.0, [None, None]);
        let placed = lru.place(gpu, layers.next().unwrap_or(0), Demand::Picked(&routes), 0..8, 1.0 / 3.0);
        placed.read(gpu).expect("the table can be read").1
    };
    let counts = [1, 1, 1, 1, 4, 5, 6, 2, 2].map(|misses| copied(misses).len());
    let ever = std::collections::BTreeSet::from_iter((0..20).flat_map(|_| copied(6)));
    f64::from(u8::from(counts != [0, 0, 1, 0, 1, 1, 2, 0, 1]) + u8::from(!ever.into_iter().eq(0..6)))
}

pub fn cases(placement: &Placement, card: &Card) -> Vec<Case> {
    use DType::*;
    let is_on_card = placement.is_on_card();
    let mut cases = Vec::new();
    let mut add = |layers: Layers, steps: &'static [usize]| {
        let ([gate, up, down], &ExpertsShape { count, active, .. }) = (layers.form.dtypes, &layers.shape);
        let store =
            layers.store.map(|(slots, misses)| format!(", {slots} slots, {misses:?}")).unwrap_or_default();
        let kind = if layers.shape.is_sigmoid { ", sigmoid, clamped, biases" } else { "" };
        let name = format!("experts, {gate}/{up}/{down}, {active} of {count}, {steps:?} tokens{store}{kind}");
        // Two products' errors add up, and the gate multiplies two more.
        let (tolerance, card) = (3.0 * if down.is_quantized() { INT8 } else { HALF }, card.clone());
        let has_store = layers.store.is_some();
        let run = move |placement: &Placement| layers.worst_step(placement, &card, steps);
        cases.push(Case::new(name, tolerance, run).reading_back(has_store));
    };
    for dtype in
        DType::ALL.into_iter().filter(|dtype| !matches!(dtype, F32 | BF16) && !dtype.is_like_an_earlier_one())
    {
        add(Layers::new([dtype; 3], 5, 2), &[2, 3, 37]);
    }
    add(Layers::new([Q4K, Q5K, Q6K], 5, 2), &[1, 37]);
    add(Layers::new([Q4K, Q4K, Q6K], 27, 5), &[1, 5]);
    add(Layers::new([F16; 3], 3, 2), &[150]);
    let mut many = Layers::new([F16; 3], 131, 8);
    many.shape.normalizes = false;
    add(many, &[1, 20]);
    let biased = |dtype, store| {
        let mut layers = Layers { store, ..Layers::new([dtype; 3], 5, 2) };
        (layers.shape.is_sigmoid, layers.shape.activation, layers.shape.scale) =
            (true, Activation::ClampedSwiglu, 0.1);
        layers
    };
    add(biased(F16, None), &[3, 37]);
    add(biased(Q8_0, None), &[2]);
    // More picks than a short grid has cubes.
    #[cfg(feature = "gpu")]
    if placement.gpu().is_some_and(|gpu| gpu.client.properties().hardware.max_cube_count.0 < 1 << 16) {
        let mut narrow = Layers::new([F16; 3], 9, 8);
        (narrow.form.width, narrow.form.inner, narrow.shape.inner) = (32, 32, 32);
        add(narrow, &[8200]);
    }
    if is_on_card {
        let stored = |store| Layers { store: Some(store), ..Layers::new([F16; 3], 5, 2) };
        for store in [(2, Misses::Copy), (6, Misses::Copy), (10, Misses::Copy), (4, Misses::Cpu)] {
            add(stored(store), &[37, 1, 3, 1, 37]);
        }
        add(biased(F16, Some((4, Misses::Cpu))), &[37, 1, 3]);
        add(biased(Q8_0, Some((4, Misses::Cpu))), &[1, 2, 1, 2]);
        // With the second, a unit of the kernel has several slots.
        for (slots, count, active) in [(70, 131, 8), (270, 400, 24)] {
            let (layers, card) = (
                Layers { store: Some((slots, Misses::Copy)), ..Layers::new([F16; 3], count, active) },
                card.clone(),
            );
            let name = format!("experts, a store of {slots} against a reference LRU");
            cases.push(
                Case::new(name, 0.0, move |placement| layers.miscounts(placement, &card)).reading_back(true),
            );
        }
        #[cfg(feature = "gpu")]
        cases.push(
            Case::new("experts, a store that admits some misses".into(), 0.0, admission_faults)
                .reading_back(true),
        );
    }
    cases
}

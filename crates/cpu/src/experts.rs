//! A mixture of experts: the choice among them, and each one's work on the tokens that chose it.

use std::borrow::Cow;

use portfire_core::{Activation, DType, Deferred, Result, Routing};
use rayon::prelude::*;

use crate::matrix::{Product, multiply_all};
use crate::memory::Arena;
use crate::{Matrix, gate};

/// Experts run together until they have about so many picks: more would outgrow the caches.
const JOINT_PICKS: usize = 16;

/// One token's use of one expert.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub token: usize,
    pub expert: usize,
    pub weight: f32,
}

/// Each token's best experts, the first of equals first. `preferences` are added to sigmoids for the choice alone.
pub fn route(logits: &[f32], routing: Routing, scale: f32, preferences: Option<&[f32]>) -> Vec<Pick> {
    let (Routing { experts, active, normalizes, is_sigmoid }, mut picks) = (routing, Vec::new());
    for (token, logits) in logits.chunks_exact(experts).enumerate() {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let score =
            |&logit: &f32| if is_sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { (logit - largest).exp() };
        let scores = Vec::from_iter(logits.iter().map(score));
        let key = |expert: usize| preferences.map_or(logits[expert], |own| scores[expert] + own[expert]);
        let mut order = Vec::from_iter(0..experts);
        order.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
        let total = match (normalizes, is_sigmoid) {
            (true, _) => order[..active].iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20,
            (false, true) => 1.0,
            (false, false) => scores.iter().sum(),
        };
        picks.extend(order[..active].iter().map(|&expert| Pick {
            token,
            expert,
            weight: scale * scores[expert] / total,
        }));
    }
    picks
}

/// A layer's gated MLPs.
pub struct Experts {
    /// The gate and up projections together, and the down projection.
    matrices: Vec<(Matrix, Matrix)>,
    /// The number of the first.
    first: usize,
}

impl Experts {
    /// From each expert's gate, up and down projections, which are given these `dtypes`.
    pub fn load(experts: &[[Deferred; 3]], dtypes: [DType; 3], width: usize, inner: usize) -> Result<Self> {
        let sizes = [(dtypes[0], inner, width), (dtypes[1], inner, width), (dtypes[2], width, inner)]
            .map(|(dtype, rows, columns)| Matrix::bytes(dtype, rows, columns));
        let arena = Arena::new(experts.iter().flat_map(|_| sizes));
        let load = |stored: &[Deferred; 3]| {
            let read = |index: usize| stored[index]()?.into_type(dtypes[index]);
            Ok((Matrix::within(&arena, &[read(0)?, read(1)?]), Matrix::within(&arena, &[read(2)?])))
        };
        Ok(Self { matrices: experts.par_iter().map(load).collect::<Result<_>>()?, first: 0 })
    }

    /// As some of a layer's, from number `first` on. Picks of the others are passed over.
    pub fn numbered_from(self, first: usize) -> Self {
        Self { first, ..self }
    }

    /// Adds each pick's weighted output to its token's row of `out`. `biases` have a row for each expert: of its gate
    /// and up projections together, and of its down projection.
    pub fn add_outputs(
        &self,
        x: &[f32],
        mut picks: Vec<Pick>,
        activation: Activation,
        biases: Option<&[Vec<f32>; 2]>,
        out: &mut [f32],
    ) {
        picks.retain(|pick| (self.first..self.first + self.matrices.len()).contains(&pick.expert));
        picks.sort_by_key(|pick| pick.expert);
        let mut rest = &picks[..];
        while let Some(last) = rest[..rest.len().min(JOINT_PICKS)].last() {
            let (joint, others) = rest.split_at(rest.partition_point(|pick| pick.expert <= last.expert));
            let (outputs, width) = (self.outputs(x, joint, activation, biases), self.matrices[0].0.columns());
            for (pick, output) in joint.iter().zip(outputs.iter().flat_map(|own| own.chunks_exact(width))) {
                let sums = out[pick.token * width..].iter_mut();
                sums.zip(output).for_each(|(sum, value)| *sum += pick.weight * value);
            }
            rest = others;
        }
    }

    /// For each expert of `picks`, which are in their order, a row for each of its own.
    fn outputs(
        &self,
        x: &[f32],
        picks: &[Pick],
        activation: Activation,
        biases: Option<&[Vec<f32>; 2]>,
    ) -> Vec<Vec<f32>> {
        let groups = Vec::from_iter(picks.chunk_by(|a, b| a.expert == b.expert));
        let (width, inner) = (self.matrices[0].0.columns(), self.matrices[0].1.columns());
        let project = |side: usize, inputs: Vec<Cow<[f32]>>| {
            let product = |(picks, x): (&&[Pick], _)| {
                let (up, down) = &self.matrices[picks[0].expert - self.first];
                let matrix = [up, down][side];
                let bias = biases.map(|all| &all[side][picks[0].expert * matrix.rows()..][..matrix.rows()]);
                Product { matrix, x, bias, residual: None }
            };
            multiply_all(&Vec::from_iter(groups.iter().zip(inputs.iter().map(Cow::as_ref)).map(product)))
        };
        let row = |pick: &Pick| &x[pick.token * width..][..width];
        let rows = |picks: &&[Pick]| match picks {
            [lone] => row(lone).into(),
            _ => Vec::from_iter(picks.iter().map(row)).concat().into(),
        };
        let gated = |joined: Vec<f32>| {
            let mut gated = vec![0.0; joined.len() / 2];
            gate(activation, &joined, inner, &mut gated);
            gated.into()
        };
        project(1, project(0, groups.iter().map(rows).collect()).into_iter().map(gated).collect())
    }
}

//! A mixture of experts: the choice among them, and each one's work on the tokens that chose it.

use portfire_core::{Activation, DType, Deferred, Result};
use rayon::prelude::*;

use crate::{Matrix, gate};

/// One token's use of one expert.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub token: usize,
    pub expert: usize,
    pub weight: f32,
}

/// Each token's `active` best of `count` experts, the first of equals first. Their weights are `scale` times
/// the softmax over those if it `normalizes`, and otherwise over all.
pub fn route(logits: &[f32], count: usize, active: usize, normalizes: bool, scale: f32) -> Vec<Pick> {
    let mut picks = Vec::new();
    for (token, logits) in logits.chunks_exact(count).enumerate() {
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let share = |&expert: &usize| (logits[expert] - logits[order[0]]).exp();
        let total: f32 = order[..if normalizes { active } else { count }].iter().map(share).sum();
        picks.extend(order[..active].iter().map(|&expert| Pick {
            token,
            expert,
            weight: scale * share(&expert) / total,
        }));
    }
    picks
}

/// A layer's gated MLPs.
pub struct Experts {
    /// The gate and up projections together, and the down projection.
    matrices: Vec<(Matrix, Matrix)>,
}

impl Experts {
    /// From each expert's gate, up and down projections, which are given these `dtypes`.
    pub fn load(experts: &[[Deferred; 3]], dtypes: [DType; 3]) -> Result<Self> {
        let load = |stored: &[Deferred; 3]| {
            let read = |index: usize| stored[index]()?.into_type(dtypes[index]);
            Ok((Matrix::new(&[read(0)?, read(1)?]), Matrix::new(&[read(2)?])))
        };
        Ok(Self { matrices: experts.par_iter().map(load).collect::<Result<_>>()? })
    }

    /// Adds each pick's weighted output to its token's row of `out`.
    pub fn add_outputs(&self, x: &[f32], mut picks: Vec<Pick>, activation: Activation, out: &mut [f32]) {
        picks.sort_by_key(|pick| pick.expert);
        for picks in picks.chunk_by(|a, b| a.expert == b.expert) {
            let (up, down) = &self.matrices[picks[0].expert];
            let (width, inner) = (up.columns(), down.columns());
            let rows: Vec<&[f32]> = picks.iter().map(|pick| &x[pick.token * width..][..width]).collect();
            let [mut joined, mut gated, mut outputs] =
                [2 * inner, inner, width].map(|width| vec![0.0; picks.len() * width]);
            up.add_matmul(&rows.concat(), &mut joined);
            gate(activation, &joined, inner, &mut gated);
            down.add_matmul(&gated, &mut outputs);
            for (pick, output) in picks.iter().zip(outputs.chunks_exact(width)) {
                out[pick.token * width..]
                    .iter_mut()
                    .zip(output)
                    .for_each(|(sum, value)| *sum += pick.weight * value);
            }
        }
    }
}

//! Mixtral: Llama's blocks, with a mixture of experts for each MLP.

use portfire_nn::{Experts, ExpertsShape, Model, Result, Weights};
use serde::Deserialize;

use crate::llama::{self, Config, FeedForward};

#[derive(Deserialize)]
struct Counts {
    num_experts: usize,
    num_experts_per_tok: usize,
}

pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, llama::attention, |weights, config| experts(weights, config, |_| {}))
}

/// Mixtral's experts, or those of a family that will `adjust` their shape.
pub fn experts(
    weights: &Weights,
    config: &Config,
    adjust: impl FnOnce(&mut ExpertsShape),
) -> Result<FeedForward> {
    let Counts { num_experts, num_experts_per_tok } = weights.config()?;
    let mut shape =
        ExpertsShape::new(num_experts, num_experts_per_tok, config.intermediate_size, config.activation());
    adjust(&mut shape);
    Experts::load(weights, config.hidden_size, shape).map(FeedForward::Sparse)
}

//! Phi-3 and Phi-4: Llama's blocks, stored with their projections joined. Partial rotation and LongRoPE
//! follow from the settings.

use portfire_nn::{Attention, AttentionShape, Linear, Mlp, Model, Result, Weights};

use crate::llama::{self, Config, FeedForward};

pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, attention, mlp)
}

fn attention(weights: &Weights, config: &Config, shape: AttentionShape) -> Result<Attention> {
    let (width, (queries, keys)) = (config.hidden_size, shape.widths());
    let joined =
        Linear::load(&weights.at("qkv_proj"), width, queries.saturating_add(keys.saturating_mul(2)))?;
    Attention::new(weights, joined, Linear::load(&weights.at("o_proj"), queries, width)?, shape)
}

fn mlp(weights: &Weights, config: &Config) -> Result<FeedForward> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let gate_and_up = Linear::load(&weights.at("gate_up_proj"), width, inner.saturating_mul(2))?;
    Mlp::gated(gate_and_up, config.activation(), Linear::load(&weights.at("down_proj"), inner, width)?)
        .map(FeedForward::Dense)
}

//! Qwen 2, 2.5 and 3: Llama's blocks, with biases on the queries, keys and values, or norms on their heads.
//! YaRN, and the window of the later layers, follow from the settings.

use portfire_nn::{Attention, AttentionShape, Model, Result, Weights};

use crate::llama::{self, Config};

/// A linear layer takes its bias wherever the checkpoint has one.
pub fn load_qwen2(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::load(weights)
}

pub fn load_qwen3(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, attention_with_head_norms, llama::mlp)
}

fn attention_with_head_norms(weights: &Weights, config: &Config, shape: AttentionShape) -> Result<Attention> {
    let [query, key] = ["q_norm", "k_norm"].map(|name| config.norm(weights.at(name), shape.head_dim));
    llama::attention(weights, config, shape)?.with_head_norms(query?, key?)
}

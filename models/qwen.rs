//! Qwen 2, 2.5 and 3: Llama's blocks, with biases on the queries, keys and values, or norms on their heads.
//! YaRN, and the window of the later layers, follow from the settings. Qwen3-MoE has experts in most layers.

use portfire_nn::{Attention, AttentionShape, Model, Result, Weights};
use serde::Deserialize;

use crate::llama::{self, Config, FeedForward};
use crate::mixtral;

#[derive(Deserialize)]
struct Sparse {
    moe_intermediate_size: usize,
    norm_topk_prob: bool,
}

/// A linear layer takes its bias wherever the checkpoint has one.
pub fn load_qwen2(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::load(weights)
}

pub fn load_qwen3(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, attention_with_head_norms, llama::mlp)
}

pub fn load_qwen3_moe(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, attention_with_head_norms, experts_or_mlp)
}

/// Some layers may be dense.
fn experts_or_mlp(weights: &Weights, config: &Config) -> Result<FeedForward> {
    if weights.contains("gate_proj.weight") {
        return llama::mlp(weights, config);
    }
    let Sparse { moe_intermediate_size, norm_topk_prob } = weights.config()?;
    mixtral::experts(weights, config, |shape| {
        (shape.inner, shape.normalizes) = (moe_intermediate_size, norm_topk_prob)
    })
}

fn attention_with_head_norms(weights: &Weights, config: &Config, shape: AttentionShape) -> Result<Attention> {
    let [query, key] = ["q_norm", "k_norm"].map(|name| config.norm(weights.at(name), shape.head_dim));
    llama::attention(weights, config, shape)?.with_head_norms(query?, key?)
}

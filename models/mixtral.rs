//! Mixtral: Llama's blocks, with a mixture of experts for each MLP.

use portfire_formats::{Format, GgufFormat, GgufKey};
use portfire_nn::{Experts, ExpertsShape, Family, Model, Result, Weights};
use serde::Deserialize;

use crate::llama::{self, Config, FeedForward};

/// Mixtral. Its GGUF file is a Llama's that has experts.
pub const MIXTRAL: Family = Family::decoder(FORMAT, load);

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "hidden_act": "silu",
            "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 1e6
        }"#,
    ),
    ignored: &["layer_types"],
    aliases: ALIASES,
    is_windowed: |_, _| Ok(true),
    rotates_whole_heads: true,
    synonyms: &[
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ],
    gguf: Some(GgufFormat {
        matches: |keys| keys.is_on("expert_count"),
        keys: &[EXPERTS, EXPERTS_USED],
        has_window: true,
        ..llama::GGUF
    }),
    ..Format::named("mixtral")
};

pub const ALIASES: &[(&str, &str)] = &[("num_experts", "num_local_experts")];
pub const EXPERTS: GgufKey = GgufKey::Count("expert_count", "num_experts");
pub const EXPERTS_USED: GgufKey = GgufKey::Count("expert_used_count", "num_experts_per_tok");

#[derive(Deserialize)]
struct Counts {
    num_experts: usize,
    num_experts_per_tok: usize,
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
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

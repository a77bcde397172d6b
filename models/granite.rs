//! Granite: Llama or Mixtral, with a multiplier on the embeddings, the scores, each block's output and the logits.

use burn::tensor::{Int, Tensor};
use portfire_formats::{Format, GgufFormat, GgufKey};
use portfire_nn::{Attention, AttentionShape, Family, Model, Result, Step, Weights};
use serde::Deserialize;

use crate::llama::{self, Config, FeedForward, Llama};
use crate::mixtral;

/// Granite with no experts.
pub const GRANITE: Family = Family::decoder(DENSE, |weights| load(weights, llama::mlp));

/// Granite-MoE.
pub const GRANITE_MOE: Family = Family::decoder(SPARSE, |weights| load(weights, experts));

/// llama.cpp takes it for a switch of all rotation.
const ROTATES: &str = "rope.scaling.finetuned";

const KEYS: [GgufKey; 6] = [
    GgufKey::Number("attention.scale", "attention_multiplier"),
    GgufKey::Number("embedding_scale", "embedding_multiplier"),
    GgufKey::Number("residual_scale", "residual_multiplier"),
    GgufKey::Number("logit_scale", "logits_scaling"),
    mixtral::EXPERTS,
    mixtral::EXPERTS_USED,
];

const DENSE: Format = Format {
    defaults: Some(
        r#"{
            "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0
        }"#,
    ),
    ignored: &["layer_types", "sliding_window"],
    rotates_whole_heads: true,
    gguf: Some(GgufFormat {
        read: |keys, _| match keys.get(ROTATES)? {
            Some(false) => {
                Err(keys.error(ROTATES, "is false, and a Granite with no rotation is not supported"))
            }
            _ => Ok(()),
        },
        keys: KEYS.split_at(4).0,
        transforms: llama::GGUF.transforms,
        ..GgufFormat::named("granite")
    }),
    ..Format::named("granite")
};

const SPARSE: Format = Format {
    defaults: Some(
        r#"{
            "num_local_experts": 8, "num_experts_per_tok": 2, "hidden_act": "silu", "rms_norm_eps": 1e-6,
            "max_position_embeddings": 2048, "attention_multiplier": 1.0, "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0, "logits_scaling": 1.0
        }"#,
    ),
    ignored: &["layer_types", "sliding_window"],
    aliases: mixtral::ALIASES,
    rotates_whole_heads: true,
    synonyms: &[
        (".block_sparse_moe.", ".mlp."),
        (".input_linear.", ".experts.gate_up_proj."),
        (".output_linear.", ".experts.down_proj."),
        (".router.layer.", ".gate."),
        (".router.", ".gate."),
    ],
    gguf: Some(GgufFormat {
        keys: &KEYS,
        transforms: llama::GGUF.transforms,
        ..GgufFormat::named("granitemoe")
    }),
    ..Format::named("granitemoe")
};

#[derive(Deserialize)]
struct Multipliers {
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
}

struct Granite(Llama, Multipliers);

impl Model for Granite {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let Self(model, multipliers) = self;
        let mut x = step.embed(&model.embedding, tokens) * multipliers.embedding_multiplier;
        for block in &model.blocks {
            x = block.attention.forward(x.clone(), &block.attention_norm, step)
                * multipliers.residual_multiplier
                + x;
            x = match &block.mlp {
                FeedForward::Dense(mlp) => {
                    mlp.forward(x.clone(), &block.mlp_norm) * multipliers.residual_multiplier + x
                }
                // Their shape has the multiplier.
                FeedForward::Sparse(_) => block.feed_forward(x, step),
            };
        }
        model.head.forward_normed(step.sampled_rows(x), &model.norm) / multipliers.logits_scaling
    }

    fn vocabulary(&self) -> usize {
        self.0.vocabulary
    }

    fn embedding_width(&self) -> Option<usize> {
        Some(self.0.embedding.width())
    }
}

fn load(weights: &Weights, mlp: llama::LoadMlp) -> Result<Box<dyn Model>> {
    Ok(Box::new(Granite(llama::parts(weights, attention, mlp)?, weights.config()?)))
}

fn attention(weights: &Weights, config: &Config, mut shape: AttentionShape) -> Result<Attention> {
    shape.scale = weights.config::<Multipliers>()?.attention_multiplier;
    llama::attention(weights, config, shape)
}

fn experts(weights: &Weights, config: &Config) -> Result<FeedForward> {
    let multipliers: Multipliers = weights.config()?;
    mixtral::experts(weights, config, |shape| shape.scale = multipliers.residual_multiplier)
}

//! Granite-MoE: Mixtral, with a multiplier on the embeddings, the scores, each block's output and the logits.

use burn::tensor::{Int, Tensor};
use portfire_nn::{Attention, AttentionShape, Model, Result, Step, Weights};
use serde::Deserialize;

use crate::llama::{self, Config, FeedForward, Llama};
use crate::mixtral;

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
        let mut x = model.embedding.forward(tokens) * multipliers.embedding_multiplier;
        for block in &model.blocks {
            x = block.attention.forward(x.clone(), &block.attention_norm, step)
                * multipliers.residual_multiplier
                + x;
            x = block.feed_forward(x, step);
        }
        model.head.forward_normed(step.sampled_rows(x), &model.norm) / multipliers.logits_scaling
    }

    fn vocabulary(&self) -> usize {
        self.0.vocabulary
    }
}

pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    Ok(Box::new(Granite(llama::parts(weights, attention, experts)?, weights.config()?)))
}

fn attention(weights: &Weights, config: &Config, mut shape: AttentionShape) -> Result<Attention> {
    shape.scale = weights.config::<Multipliers>()?.attention_multiplier;
    llama::attention(weights, config, shape)
}

fn experts(weights: &Weights, config: &Config) -> Result<FeedForward> {
    let multipliers: Multipliers = weights.config()?;
    mixtral::experts(weights, config, |shape| shape.scale = multipliers.residual_multiplier)
}

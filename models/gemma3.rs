//! Gemma 3's text model: a norm on both sides of each attention and MLP, and most layers local, with a window
//! and rotary positions of their own.

use burn::tensor::{Int, Tensor};
use portfire_nn::{
    Activation, Attention, AttentionShape, Embedding, Error, Linear, Mlp, Model, Norm, Result, Step, Weights,
};
use serde::Deserialize;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    query_pre_attn_scalar: f32,
    hidden_activation: Activation,
    rms_norm_eps: f32,
    final_logit_softcapping: Option<f32>,
    tie_word_embeddings: bool,
}

struct Gemma {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    config: Config,
}

struct Block {
    before_attention: Norm,
    attention: Attention,
    after_attention: Norm,
    before_mlp: Norm,
    mlp: Mlp,
    after_mlp: Norm,
}

impl Model for Gemma {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let mut x = self.embedding.forward(tokens);
        for block in &self.blocks {
            let attended = block.attention.forward(x.clone(), &block.before_attention, step);
            x = block.after_attention.forward_plus(attended, x);
            x = block.after_mlp.forward_plus(block.mlp.forward(x.clone(), &block.before_mlp), x);
        }
        let logits = self.head.forward_normed(step.sampled_rows(x), &self.norm);
        match self.config.final_logit_softcapping {
            Some(cap) => (logits / cap).tanh() * cap,
            None => logits,
        }
    }

    fn vocabulary(&self) -> usize {
        self.config.vocab_size
    }
}

pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config: Config = weights.config()?;
    if let Some(cap) = config.final_logit_softcapping.filter(|&cap| cap <= 0.0) {
        return Err(Error::new(format!("`final_logit_softcapping` must be positive, not {cap}")));
    }
    let (width, vocabulary, head_dim) = (config.hidden_size, config.vocab_size, config.head_dim);
    let norm = |weights: Weights, width| Norm::rms_plus_one(&weights, width, config.rms_norm_eps);

    let block = |layer: usize| {
        let mut shape = AttentionShape::new(config.num_attention_heads, config.num_key_value_heads, head_dim);
        (shape.rotary, shape.window) = (weights.rotary(head_dim, layer)?, weights.window(layer)?);
        shape.scale = config.query_pre_attn_scalar.powf(-0.5);
        let weights = weights.at(format_args!("model.layers.{layer}"));
        let [query, key] =
            ["self_attn.q_norm", "self_attn.k_norm"].map(|name| norm(weights.at(name), head_dim));
        let mlp = Mlp::load(&weights.at("mlp"), width, config.intermediate_size, config.hidden_activation);
        Ok(Block {
            before_attention: norm(weights.at("input_layernorm"), width)?,
            attention: Attention::load(&weights.at("self_attn"), width, shape)?
                .with_head_norms(query?, key?)?,
            after_attention: norm(weights.at("post_attention_layernorm"), width)?,
            before_mlp: norm(weights.at("pre_feedforward_layernorm"), width)?,
            mlp: mlp?,
            after_mlp: norm(weights.at("post_feedforward_layernorm"), width)?,
        })
    };
    let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
    let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
    let norm = norm(weights.at("model.norm"), width)?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    Ok(Box::new(Gemma { embedding: embedding.scaled((width as f32).sqrt()), blocks, norm, head, config }))
}

//! Llama 2 and 3, Mistral and SmolLM: pre-norm blocks of grouped-query attention and a gated MLP.

use burn::tensor::{Int, Tensor};
use portfire_nn::{
    Attention, AttentionShape, Embedding, GatedMlp, Linear, Model, Result, RmsNorm, Step, Weights,
};
use serde::Deserialize;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: std::num::NonZeroUsize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    tie_word_embeddings: bool,
    /// Read only so that another activation is refused.
    #[serde(rename = "hidden_act")]
    _activation: Option<Activation>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    #[serde(alias = "swish")]
    Silu,
}

struct Llama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    vocabulary: usize,
}

struct Block {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    mlp: GatedMlp,
}

impl Model for Llama {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let mut x = self.embedding.forward(tokens);
        for block in &self.blocks {
            x = block.attention.residual(x, &block.attention_norm, step);
            x = block.mlp.residual(x, &block.mlp_norm);
        }
        self.head.forward_normed(step.sampled_rows(x), &self.norm)
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }
}

pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config: Config = weights.config().parse()?;
    let (width, vocabulary, heads) =
        (config.hidden_size, config.vocab_size, config.num_attention_heads.get());
    let norm = |weights: Weights| RmsNorm::load(&weights, width, config.rms_norm_eps.unwrap_or(1e-6));
    let frequencies = weights.config().rope_frequencies(config.head_dim.unwrap_or(width / heads))?;

    let block = |layer: usize| {
        let mut shape =
            AttentionShape::new(heads, config.num_key_value_heads.unwrap_or(heads), frequencies.clone());
        shape.window = weights.config().window(layer)?;
        let weights = weights.at(format_args!("model.layers.{layer}"));
        Ok(Block {
            attention_norm: norm(weights.at("input_layernorm"))?,
            attention: Attention::load(&weights.at("self_attn"), width, shape)?,
            mlp_norm: norm(weights.at("post_attention_layernorm"))?,
            mlp: GatedMlp::load(&weights.at("mlp"), width, config.intermediate_size)?,
        })
    };
    let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
    let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    Ok(Box::new(Llama { embedding, blocks, norm: norm(weights.at("model.norm"))?, head, vocabulary }))
}

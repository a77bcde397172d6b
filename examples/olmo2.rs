//! OLMo 2, added from outside: norms after the attention and the MLP in place of before them, and on the queries
//! and keys of all heads together. This program is the whole `portfire` command, with one more family:
//!
//! `cargo run --release --example olmo2 -- chat -m allenai/OLMo-2-0425-1B-Instruct`

use std::process::ExitCode;

use portfire::family::{Family, Format, GgufFormat};
use portfire::nn::{
    Activation, Attention, AttentionShape, Embedding, Int, Linear, Mlp, Model, Norm, Result, Step, Tensor,
    Weights,
};
use serde::Deserialize;

pub const OLMO2: Family = Family::decoder(FORMAT, Olmo2::load);

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-5,
            "max_position_embeddings": 2048, "tie_word_embeddings": false, "eos_token_id": 50279
        }"#,
    ),
    ignored: &["sliding_window", "layer_types"],
    rotates_whole_heads: true,
    gguf: Some(GgufFormat {
        layer_modules: &[
            ("post_attention_norm", "post_attention_layernorm"),
            ("post_ffw_norm", "post_feedforward_layernorm"),
        ],
        ..GgufFormat::named("olmo2")
    }),
    ..Format::named("olmo2")
};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    hidden_act: Activation,
    rms_norm_eps: f32,
    tie_word_embeddings: bool,
}

struct Olmo2 {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    vocabulary: usize,
}

struct Block {
    attention: Attention,
    query_norm: Norm,
    key_norm: Norm,
    after_attention: Norm,
    mlp: Mlp,
    after_mlp: Norm,
}

impl Model for Olmo2 {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let x = self.blocks.iter().fold(self.embedding.forward(tokens), |x, block| block.forward(x, step));
        self.head.forward_normed(step.sampled_rows(x), &self.norm)
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }
}

impl Olmo2 {
    fn load(weights: &Weights) -> Result<Box<dyn Model>> {
        let config: Config = weights.config()?;
        let (width, vocabulary) = (config.hidden_size, config.vocab_size);
        let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
        let blocks = (0..config.num_hidden_layers).map(|layer| Block::load(weights, &config, layer));
        Ok(Box::new(Self {
            blocks: blocks.collect::<Result<_>>()?,
            norm: Norm::rms(&weights.at("model.norm"), width, config.rms_norm_eps)?,
            head: if config.tie_word_embeddings {
                embedding.tied_head()
            } else {
                Linear::load(&weights.at("lm_head"), width, vocabulary)?
            },
            embedding,
            vocabulary,
        }))
    }
}

impl Block {
    fn forward(&self, x: Tensor<2>, step: &Step) -> Tensor<2> {
        let joined = self.attention.project(x.clone(), None);
        let joined = Norm::forward_each(&[&self.query_norm, &self.key_norm], joined);
        let attended = self.attention.output().forward(self.attention.attend(joined, step));
        let x = self.after_attention.forward_plus(attended, x);
        self.after_mlp.forward_plus(self.mlp.forward(x.clone(), None), x)
    }

    fn load(weights: &Weights, config: &Config, layer: usize) -> Result<Self> {
        let mut shape =
            AttentionShape::new(config.num_attention_heads, config.num_key_value_heads, config.head_dim);
        shape.rotary = weights.rotary(config.head_dim, layer)?;
        let (width, (queries, keys)) = (config.hidden_size, shape.widths());
        let weights = weights.at(format!("model.layers.{layer}"));
        let norm = |name, width| Norm::rms(&weights.at(name), width, config.rms_norm_eps);
        Ok(Self {
            attention: Attention::load(&weights.at("self_attn"), width, shape)?,
            query_norm: norm("self_attn.q_norm", queries)?,
            key_norm: norm("self_attn.k_norm", keys)?,
            after_attention: norm("post_attention_layernorm", width)?,
            mlp: Mlp::load(&weights.at("mlp"), width, config.intermediate_size, config.hidden_act)?,
            after_mlp: norm("post_feedforward_layernorm", width)?,
        })
    }
}

fn main() -> ExitCode {
    portfire::register_family(OLMO2);
    portfire::run_command()
}

//! BERT, as sentence encoders use it: learned positions, attention in both directions, and a layer norm
//! after each residual sum.

use std::num::NonZeroUsize;

use burn::tensor::{Int, Tensor};
use portfire_formats::Format;
use portfire_nn::{
    Activation, Attention, AttentionShape, Embedding, Encoder, Family, Linear, Mlp, Norm, Result, Step,
    Weights,
};
use serde::Deserialize;

/// BERT, as a sentence encoder.
pub const BERT: Family = Family::encoder(FORMAT, load);

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072,
            "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_act": "gelu",
            "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2
        }"#,
    ),
    fixed: &[
        ("position_embedding_type", r#""absolute""#),
        ("is_decoder", "false"),
        ("add_cross_attention", "false"),
    ],
    prefixes: &[("bert.", "")],
    left_out: &["pooler.", "cls."],
    ..Format::named("bert")
};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: NonZeroUsize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_act: Activation,
    layer_norm_eps: f32,
}

struct Bert {
    words: Embedding,
    positions: Embedding,
    /// A text on its own is all of the first segment.
    segment: Tensor<2>,
    norm: Norm,
    blocks: Vec<Block>,
    vocabulary: usize,
}

struct Block {
    attention: Attention,
    attention_norm: Norm,
    mlp: Mlp,
    mlp_norm: Norm,
}

impl Encoder for Bert {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let embedded = self.words.forward(tokens) + self.positions.forward(step.positions());
        let mut x = self.norm.forward(embedded + self.segment.clone());
        for block in &self.blocks {
            x = block.attention_norm.forward(block.attention.residual(x, None, step));
            x = block.mlp_norm.forward(block.mlp.residual(x, None));
        }
        x
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }
}

fn load(weights: &Weights) -> Result<Box<dyn Encoder>> {
    let config: Config = weights.config()?;
    let (width, inner, heads) =
        (config.hidden_size, config.intermediate_size, config.num_attention_heads.get());
    let norm = |weights: Weights| Norm::layer(&weights.at("LayerNorm"), width, config.layer_norm_eps);

    let block = |layer: usize| {
        let mut shape = AttentionShape::new(heads, heads, width / heads);
        shape.is_causal = false;
        let weights = weights.at(format_args!("encoder.layer.{layer}"));
        let linear = |name, inputs, outputs| Linear::load(&weights.at(name), inputs, outputs);
        let parts = [("query", width), ("key", width), ("value", width)];
        let joined = Linear::stack(&weights.at("attention.self"), width, &parts)?;
        let (up, down) = (linear("intermediate.dense", width, inner)?, linear("output.dense", inner, width)?);
        Ok(Block {
            attention: Attention::new(
                &weights,
                joined,
                linear("attention.output.dense", width, width)?,
                shape,
            )?,
            attention_norm: norm(weights.at("attention.output"))?,
            mlp: Mlp::new(up, config.hidden_act, down)?,
            mlp_norm: norm(weights.at("output"))?,
        })
    };
    let tables = weights.at("embeddings");
    Ok(Box::new(Bert {
        words: Embedding::load(&tables.at("word_embeddings"), config.vocab_size, width)?,
        positions: Embedding::load(&tables.at("position_embeddings"), config.max_position_embeddings, width)?,
        segment: tables
            .tensor("token_type_embeddings.weight", [config.type_vocab_size, width])?
            .narrow(0, 0, 1),
        norm: norm(tables)?,
        blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
        vocabulary: config.vocab_size,
    }))
}

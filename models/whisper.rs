//! Whisper: two convolutions and an encoder over log-mel frames, and a decoder that attends to the result.

use std::num::NonZeroUsize;

use burn::tensor::{Int, Tensor};
use portfire_formats::Format;
use portfire_nn::{
    Activation, Attention, AttentionShape, Convolution, CrossAttention, Embedding, Family, Linear, Mlp,
    Model, Norm, Result, SpeechModel, Step, Weights,
};
use serde::Deserialize;

/// Whisper.
pub const WHISPER: Family = Family::speech(FORMAT, load);

const FORMAT: Format = Format {
    defaults: Some(r#"{ "activation_function": "gelu", "tie_word_embeddings": true }"#),
    fixed: &[("scale_embedding", "false")],
    prefixes: &[("proj_out.", "lm_head."), ("encoder.", "model.encoder."), ("decoder.", "model.decoder.")],
    embeddings: "model.decoder.embed_tokens.weight",
    ..Format::named("whisper")
};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    num_mel_bins: usize,
    d_model: usize,
    encoder_layers: NonZeroUsize,
    encoder_attention_heads: NonZeroUsize,
    encoder_ffn_dim: usize,
    decoder_layers: usize,
    decoder_attention_heads: NonZeroUsize,
    decoder_ffn_dim: usize,
    max_source_positions: usize,
    max_target_positions: usize,
    activation_function: Activation,
    tie_word_embeddings: bool,
}

struct Whisper {
    convolutions: [Convolution; 2],
    encoder: Stack<Block>,
    embedding: Embedding,
    decoder: Stack<DecoderBlock>,
    head: Linear,
    config: Config,
}

struct Stack<B> {
    positions: Tensor<2>,
    blocks: Vec<B>,
    norm: Norm,
}

struct Block {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    mlp: Mlp,
}

struct DecoderBlock {
    own: Block,
    cross_norm: Norm,
    cross: CrossAttention,
}

impl Whisper {
    /// `look` sees each layer's input to its cross-attention.
    fn decode(
        &self,
        tokens: Tensor<1, Int>,
        step: &Step,
        mut look: impl FnMut(usize, &Tensor<2>),
    ) -> Tensor<2> {
        let mut x =
            self.embedding.forward(tokens) + self.decoder.positions.clone().select(0, step.positions());
        for (layer, DecoderBlock { own, cross_norm, cross }) in self.decoder.blocks.iter().enumerate() {
            x = own.attention.residual(x, &own.attention_norm, step);
            look(layer, &x);
            x = cross.residual(x, cross_norm, step);
            x = own.mlp.residual(x, &own.mlp_norm);
        }
        x
    }
}

impl Model for Whisper {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        self.head.forward_normed(step.sampled_rows(self.decode(tokens, step, |_, _| ())), &self.decoder.norm)
    }

    fn vocabulary(&self) -> usize {
        self.config.vocab_size
    }

    fn max_context(&self) -> Option<usize> {
        Some(self.config.max_target_positions)
    }
}

impl SpeechModel for Whisper {
    fn window(&self) -> [usize; 2] {
        [2 * self.config.max_source_positions, self.config.num_mel_bins]
    }

    fn heads(&self) -> [usize; 2] {
        [self.config.decoder_layers, self.config.decoder_attention_heads.get()]
    }

    fn encode(&self, features: Tensor<2>, step: &Step) -> Tensor<2> {
        let [first, second] = &self.convolutions;
        let mut x = second.forward(first.forward(features)) + self.encoder.positions.clone();
        for block in &self.encoder.blocks {
            x = block.attention.residual(x, &block.attention_norm, step);
            x = block.mlp.residual(x, &block.mlp_norm);
        }
        self.encoder.norm.forward(x)
    }

    fn remember(&self, audio: Tensor<2>, step: &Step) {
        self.decoder.blocks.iter().for_each(|block| block.cross.remember(audio.clone(), step));
    }

    fn scores(
        &self,
        tokens: Tensor<1, Int>,
        step: &Step,
        audio: Tensor<2>,
        heads: &[[usize; 2]],
    ) -> Vec<Tensor<2>> {
        let mut scores = Vec::new();
        self.decode(tokens, step, |layer, x| {
            let heads: Vec<usize> =
                heads.iter().filter(|head| head[0] == layer).map(|head| head[1]).collect();
            let block = &self.decoder.blocks[layer];
            scores.extend(block.cross.scores(x.clone(), &block.cross_norm, audio.clone(), &heads));
        });
        scores
    }
}

fn load(weights: &Weights) -> Result<Box<dyn SpeechModel>> {
    let config: Config = weights.config()?;
    let (width, vocabulary, length) = (config.d_model, config.vocab_size, config.max_source_positions);
    let (encoder, decoder) = (weights.at("model.encoder"), weights.at("model.decoder"));
    let norm = |weights: Weights| Norm::layer(&weights, width, 1e-5);

    let block = |weights: &Weights, heads: usize, inner: usize, is_causal: bool| {
        let mut shape = AttentionShape::new(heads, heads, width / heads);
        shape.is_causal = is_causal;
        let linear = |name, inputs, outputs| Linear::load(&weights.at(name), inputs, outputs);
        let joined = Linear::stack(
            &weights.at("self_attn"),
            width,
            &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
        )?;
        Ok(Block {
            attention_norm: norm(weights.at("self_attn_layer_norm"))?,
            attention: Attention::new(weights, joined, linear("self_attn.out_proj", width, width)?, shape)?,
            mlp_norm: norm(weights.at("final_layer_norm"))?,
            mlp: Mlp::new(
                linear("fc1", width, inner)?,
                config.activation_function,
                linear("fc2", inner, width)?,
            )?,
        })
    };
    let encoder_block = |layer| {
        let heads = config.encoder_attention_heads.get();
        block(&encoder.at(format_args!("layers.{layer}")), heads, config.encoder_ffn_dim, false)
    };
    let decoder_block = |layer| {
        let (weights, heads) =
            (decoder.at(format_args!("layers.{layer}")), config.decoder_attention_heads.get());
        Ok(DecoderBlock {
            own: block(&weights, heads, config.decoder_ffn_dim, true)?,
            cross_norm: norm(weights.at("encoder_attn_layer_norm"))?,
            cross: CrossAttention::load(&weights.at("encoder_attn"), width, heads, length)?,
        })
    };
    let convolution =
        |name, inputs, stride| Convolution::load(&encoder.at(name), inputs, width, stride, Activation::Gelu);
    let embedding = Embedding::load(&decoder.at("embed_tokens"), vocabulary, width)?;
    Ok(Box::new(Whisper {
        convolutions: [convolution("conv1", config.num_mel_bins, 1)?, convolution("conv2", width, 2)?],
        encoder: Stack {
            positions: encoder.tensor("embed_positions.weight", [length, width])?,
            blocks: (0..config.encoder_layers.get()).map(encoder_block).collect::<Result<_>>()?,
            norm: norm(encoder.at("layer_norm"))?,
        },
        decoder: Stack {
            positions: decoder.tensor("embed_positions.weight", [config.max_target_positions, width])?,
            blocks: (0..config.decoder_layers).map(decoder_block).collect::<Result<_>>()?,
            norm: norm(decoder.at("layer_norm"))?,
        },
        head: if config.tie_word_embeddings {
            embedding.tied_head()
        } else {
            Linear::load(&weights.at("lm_head"), width, vocabulary)?
        },
        embedding,
        config,
    }))
}

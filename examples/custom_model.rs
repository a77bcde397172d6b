//! GPT-2, added from outside. This program is the whole `portfire` command, with one more family:
//!
//! `cargo run --release --example custom_model -- generate -m openai-community/gpt2 --prompt "Once upon"`

use std::num::NonZeroUsize;
use std::process::ExitCode;

use portfire::nn::{
    Activation, Attention, AttentionShape, Embedding, Int, Linear, Mlp, Model, Norm, Result, Step, Tensor,
    Weights,
};
use serde::Deserialize;

/// The keys of `config.json` that matter here.
#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_inner: Option<usize>,
    n_layer: usize,
    n_head: NonZeroUsize,
    activation_function: Activation,
    layer_norm_epsilon: f32,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
}

struct Gpt2 {
    words: Embedding,
    /// A plain Burn tensor, which `--quant` leaves alone: the model is sensitive to it.
    positions: Tensor<2>,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    config: Config,
}

struct Block {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    mlp: Mlp,
}

impl Model for Gpt2 {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let mut x = self.words.forward(tokens) + self.positions.clone().select(0, step.positions());
        for block in &self.blocks {
            x = block.attention.residual(x, &block.attention_norm, step);
            x = block.mlp.residual(x, &block.mlp_norm);
        }
        self.head.forward_normed(step.sampled_rows(x), &self.norm)
    }

    fn vocabulary(&self) -> usize {
        self.config.vocab_size
    }

    fn max_context(&self) -> Option<usize> {
        Some(self.config.n_positions)
    }
}

impl Gpt2 {
    fn load(weights: &Weights) -> Result<Self> {
        let config: Config = weights.config()?;
        let words = Embedding::load(&weights.at("wte"), config.vocab_size, config.n_embd)?;
        Ok(Self {
            positions: weights.tensor("wpe.weight", [config.n_positions, config.n_embd])?,
            blocks: (0..config.n_layer)
                .map(|layer| Block::load(weights, &config, layer))
                .collect::<Result<_>>()?,
            norm: Norm::layer(&weights.at("ln_f"), config.n_embd, config.layer_norm_epsilon)?,
            head: words.tied_head(),
            words,
            config,
        })
    }
}

impl Block {
    fn load(weights: &Weights, config: &Config, layer: usize) -> Result<Self> {
        let weights = weights.at(format!("h.{layer}"));
        let (width, heads) = (config.n_embd, config.n_head.get());
        let inner = config.n_inner.unwrap_or(4 * width);
        let norm = |name| Norm::layer(&weights.at(name), width, config.layer_norm_epsilon);
        // GPT-2 stores its matrices as [inputs, outputs].
        let linear = |name, inputs, outputs| Linear::load_transposed(&weights.at(name), inputs, outputs);

        let mut shape = AttentionShape::new(heads, heads, width / heads);
        if !config.scale_attn_weights {
            shape.scale = 1.0;
        }
        if config.scale_attn_by_inverse_layer_idx {
            shape.scale /= (layer + 1) as f32;
        }
        let (joined, output) =
            (linear("attn.c_attn", width, 3 * width)?, linear("attn.c_proj", width, width)?);
        let (up, down) = (linear("mlp.c_fc", width, inner)?, linear("mlp.c_proj", inner, width)?);
        Ok(Self {
            attention_norm: norm("ln_1")?,
            attention: Attention::new(&weights, joined, output, shape)?,
            mlp_norm: norm("ln_2")?,
            mlp: Mlp::new(up, config.activation_function, down)?,
        })
    }
}

fn main() -> ExitCode {
    portfire::register("gpt2", Gpt2::load);
    portfire::run_command()
}

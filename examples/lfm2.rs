//! LFM2, added from outside: gated short convolutions, with grouped-query attention every few layers. This program is
//! the whole `portfire` command, with one more family:
//!
//! `cargo run --release --example lfm2 -- chat -m LiquidAI/LFM2-350M`

use std::num::NonZeroU32;
use std::process::ExitCode;

use portfire::family::{self, Family, Format, GgufFormat, GgufKey, GgufKeys, GgufWriter, Transform};
use portfire::nn::{
    self, Activation, Attention, AttentionShape, CausalConv, Embedding, Int, Linear, Mlp, Model, Norm,
    Result, Step, Tensor, Weights,
};
use serde::Deserialize;

pub const LFM2: Family = Family::decoder(FORMAT, load);

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "conv_L_cache": 3, "conv_bias": false,
            "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
            "norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 128000,
            "tie_word_embeddings": true, "bos_token_id": 1, "eos_token_id": 2
        }"#,
    ),
    aliases: &[
        ("rms_norm_eps", "norm_eps"),
        ("block_ff_dim", "intermediate_size"),
        ("tie_embedding", "tie_word_embeddings"),
    ],
    complete,
    rotates_whole_heads: true,
    gguf: Some(GgufFormat {
        keys: &[GgufKey::Count("shortconv.l_cache", "conv_L_cache")],
        read: read_gguf,
        write: write_gguf,
        outer_modules: &[("token_embd_norm", "model.embedding_norm")],
        layer_modules: &[
            ("attn_norm", "operator_norm"),
            ("attn_q_norm", "self_attn.q_layernorm"),
            ("attn_k_norm", "self_attn.k_layernorm"),
            ("attn_output", "self_attn.out_proj"),
            ("shortconv.in_proj", "conv.in_proj"),
            ("shortconv.conv", "conv.conv"),
            ("shortconv.out_proj", "conv.out_proj"),
            ("ffn_norm", "ffn_norm"),
            ("ffn_gate", "feed_forward.w1"),
            ("ffn_up", "feed_forward.w3"),
            ("ffn_down", "feed_forward.w2"),
        ],
        transforms: &[("shortconv.conv", Transform::Squeeze)],
        pre_tokenizers: &[("lfm2", "llama-bpe")],
        ..GgufFormat::named("lfm2")
    }),
    ..Format::named("lfm2")
};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    layer_types: Vec<LayerType>,
    #[serde(rename = "conv_L_cache")]
    taps: usize,
    norm_eps: f32,
    tie_word_embeddings: bool,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    Conv,
    FullAttention,
}

struct Lfm2 {
    embedding: Embedding,
    blocks: Vec<(Norm, Mixer, Norm, Mlp)>,
    norm: Norm,
    head: Linear,
    vocabulary: usize,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Mixer {
    Attention(Attention),
    Conv { input: Linear, conv: CausalConv, output: Linear },
}

impl Model for Lfm2 {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let mut x = self.embedding.forward(tokens);
        for (mixer_norm, mixer, mlp_norm, mlp) in &self.blocks {
            x = match mixer {
                Mixer::Attention(attention) => attention.residual(x, mixer_norm, step),
                Mixer::Conv { input, conv, output } => {
                    let [before, after, values] = nn::split(input.forward_normed(x.clone(), mixer_norm));
                    output.forward_plus(after * conv.forward(before * values, step), x)
                }
            };
            x = mlp.residual(x, mlp_norm);
        }
        self.head.forward_normed(step.sampled_rows(x), &self.norm)
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config: Config = weights.config()?;
    let (width, inner, vocabulary) = (config.hidden_size, config.intermediate_size, config.vocab_size);
    let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
    let mut blocks = Vec::new();
    for layer in 0..config.layer_types.len() {
        let weights = weights.at(format!("model.layers.{layer}"));
        let norm = |name| Norm::rms(&weights.at(name), width, config.norm_eps);
        let gate_and_up = Linear::stack(&weights.at("feed_forward"), width, &[("w1", inner), ("w3", inner)])?;
        let down = Linear::load(&weights.at("feed_forward.w2"), inner, width)?;
        let mlp = Mlp::gated(gate_and_up, Activation::Silu, down)?;
        blocks.push((norm("operator_norm")?, mixer(&weights, &config, layer)?, norm("ffn_norm")?, mlp));
    }
    let norm = Norm::rms(&weights.at("model.embedding_norm"), width, config.norm_eps)?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    Ok(Box::new(Lfm2 { embedding, blocks, norm, head, vocabulary }))
}

fn mixer(weights: &Weights, config: &Config, layer: usize) -> Result<Mixer> {
    let (width, head_dim) = (config.hidden_size, config.head_dim);
    if config.layer_types[layer] == LayerType::Conv {
        return Ok(Mixer::Conv {
            input: Linear::load(&weights.at("conv.in_proj"), width, 3 * width)?,
            conv: CausalConv::load(&weights.at("conv.conv"), width, config.taps)?,
            output: Linear::load(&weights.at("conv.out_proj"), width, width)?,
        });
    }
    let mut shape = AttentionShape::new(config.num_attention_heads, config.num_key_value_heads, head_dim);
    shape.rotary = weights.rotary(head_dim, layer)?;
    let (weights, (queries, keys)) = (weights.at("self_attn"), shape.widths());
    let joined = Linear::stack(&weights, width, &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
    let output = Linear::load(&weights.at("out_proj"), queries, width)?;
    let [query, key] =
        ["q_layernorm", "k_layernorm"].map(|name| Norm::rms(&weights.at(name), head_dim, config.norm_eps));
    Ok(Mixer::Attention(Attention::new(&weights, joined, output, shape)?.with_head_norms(query?, key?)?))
}

/// Works out the MLP's real width, and each layer's type.
fn complete(config: &mut family::Config) -> family::Result<()> {
    if config.required("block_auto_adjust_ff_dim")? {
        let mut inner = 2 * u64::from(config.required::<u32>("intermediate_size")?) / 3;
        if let Some(multiplier) = config.get::<f64>("block_ffn_dim_multiplier")? {
            let multiple = config.required::<NonZeroU32>("block_multiple_of")?.get();
            inner = u64::from((multiplier * inner as f64) as u32).next_multiple_of(multiple.into());
        }
        config.set("intermediate_size", inner);
        config.set("block_auto_adjust_ff_dim", false);
    }
    ["block_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of", "tie_embedding"]
        .into_iter()
        .for_each(|key| config.remove(key));
    let (layers, attending) =
        (config.required::<u16>("num_hidden_layers")?, config.get::<Vec<u16>>("full_attn_idxs")?);
    match config.get::<Vec<LayerType>>("layer_types")? {
        Some(types) if types.len() == usize::from(layers) => {}
        Some(_) => return Err(config.error("`layer_types` must have an entry for each layer")),
        None => set_layer_types(
            config,
            (0..layers).map(|layer| attending.as_ref().is_none_or(|all| all.contains(&layer))),
        ),
    }
    Ok(())
}

fn set_layer_types(config: &mut family::Config, attends: impl Iterator<Item = bool>) {
    config.set(
        "layer_types",
        Vec::from_iter(attends.map(|attends| if attends { "full_attention" } else { "conv" })),
    );
}

/// GGUF has each layer's number of key heads, which is 0 in a convolution.
const KEY_HEADS: &str = "attention.head_count_kv";

fn read_gguf(keys: &GgufKeys, config: &mut family::Config) -> family::Result<()> {
    let heads: Vec<u32> = keys.required(KEY_HEADS)?;
    config.set("num_key_value_heads", heads.iter().max().copied());
    set_layer_types(config, heads.iter().map(|&count| count > 0));
    config.set("block_auto_adjust_ff_dim", false);
    Ok(())
}

fn write_gguf(config: &family::Config, file: &mut GgufWriter) -> family::Result<()> {
    let (heads, types): (i32, Vec<LayerType>) =
        (config.required("num_key_value_heads")?, config.required("layer_types")?);
    file.set(
        KEY_HEADS,
        Vec::from_iter(types.iter().map(|kind| if *kind == LayerType::Conv { 0 } else { heads })),
    );
    Ok(())
}

fn main() -> ExitCode {
    portfire::register_family(LFM2);
    portfire::run_command()
}

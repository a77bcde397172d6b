//! Qwen3.5, 3.6 and 3.8, and Qwen3-Next before them: gated delta nets, with gated attention every few layers. Those with
//! experts have one more that every token takes.

use std::num::{NonZeroU16, NonZeroU32};

use burn::tensor::{Int, Tensor};
use portfire_formats::gguf::{GgufKeys, GgufWriter};
use portfire_formats::{self as formats, Format, GgufFormat, GgufKey, RawTensor, Transform, View};
use portfire_nn::{
    Activation, Attention, AttentionShape, DeltaHeads, DeltaNet, Embedding, Ends, Experts, ExpertsShape,
    Family, Head, HeadBlock, Linear, Mlp, Model, MultiTokenHead, Norm, Outputs, Result, Step, Vision,
    Weights,
};
use serde::{Deserialize, Serialize};

use crate::{mixtral, qwen3_vl, vision};

/// Qwen3.5 and its successors.
pub const QWEN3_5: Family = Family::decoder(DENSE, load);

/// The same with experts.
pub const QWEN3_5_MOE: Family = Family::decoder(SPARSE, load);

/// Qwen3-Next.
pub const QWEN3_NEXT: Family = Family::decoder(NEXT, load);

macro_rules! defaults {
    ($own:literal) => {
        Some(concat!(
            r#"{
                "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32,
                "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "hidden_act": "silu", "rms_norm_eps": 1e-6,
                "max_position_embeddings": 32768, "tie_word_embeddings": false, "mrope_section": [11, 11, 10],"#,
            $own,
            "}"
        ))
    };
}

const DENSE: Format = Format {
    wrappers: &["qwen3_5"],
    defaults: defaults!(
        r#""vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
           "num_key_value_heads": 4"#
    ),
    ignored: &["output_gate_type", "sliding_window"],
    fixed: &[("hidden_act", r#""silu""#)],
    complete,
    prefixes: &[("model.language_model.", "model.")],
    left_out: &["visual."],
    views: head_as_last_layer,
    gguf: Some(GGUF),
    ..Format::named("qwen3_5_text")
};

pub const SPARSE: Format = Format {
    model_type: "qwen3_5_moe_text",
    wrappers: &["qwen3_5_moe"],
    defaults: defaults!(
        r#""vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 512, "num_hidden_layers": 40,
           "num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8,
           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512"#
    ),
    ignored: &["output_gate_type", "sliding_window", "norm_topk_prob"],
    aliases: mixtral::ALIASES,
    gguf: Some(SPARSE_GGUF),
    ..DENSE
};

const NEXT: Format = Format {
    model_type: "qwen3_next",
    wrappers: &[],
    defaults: defaults!(
        r#""vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
           "num_key_value_heads": 2, "num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
           "decoder_sparse_step": 1, "mlp_only_layers": []"#
    ),
    ignored: &["output_gate_type", "sliding_window"],
    gguf: Some(GgufFormat {
        architecture: "qwen3next",
        read: read_gguf,
        rearrange: |_, _, tensor| Ok(tensor),
        ..SPARSE_GGUF
    }),
    ..SPARSE
};

const KEYS: [GgufKey; 8] = [
    GgufKey::Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    GgufKey::Count("ssm.group_count", "linear_num_key_heads"),
    GgufKey::Count("ssm.state_size", "linear_key_head_dim"),
    GgufKey::Count("ssm.time_step_rank", "linear_num_value_heads"),
    mixtral::EXPERTS,
    mixtral::EXPERTS_USED,
    GgufKey::Count("expert_feed_forward_length", "moe_intermediate_size"),
    GgufKey::Count(SHARED_WIDTH, "shared_expert_intermediate_size"),
];

pub const GGUF: GgufFormat = GgufFormat {
    keys: KEYS.split_at(4).0,
    read: |keys, config| {
        config.set(IS_TILED, true);
        qwen3_vl::read_sections(keys, config)?;
        read_gguf(keys, config)
    },
    write: write_gguf,
    layer_modules: &[
        ("post_attention_norm", "post_attention_layernorm"),
        ("attn_qkv", "linear_attn.in_proj_qkv"),
        ("attn_gate", "linear_attn.in_proj_z"),
        ("attn_qkv_gate", "linear_attn.in_proj_qkv_and_z"),
        ("ssm_in", "linear_attn.in_proj_qkvz"),
        ("ssm_beta", "linear_attn.in_proj_b"),
        ("ssm_alpha", "linear_attn.in_proj_a"),
        ("ssm_beta_alpha", "linear_attn.in_proj_b_and_a"),
        ("ssm_ba", "linear_attn.in_proj_ba"),
        ("ssm_conv1d", "linear_attn.conv1d"),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm", "linear_attn.norm"),
        ("ssm_out", "linear_attn.out_proj"),
        ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
        ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
        ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
        ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ],
    transforms: &[
        ("attn_norm", Transform::AddOne),
        ("attention_norm", Transform::AddOne),
        ("q_norm", Transform::AddOne),
        ("k_norm", Transform::AddOne),
        ("output_norm", Transform::AddOne),
        ("nextn.enorm", Transform::AddOne),
        ("nextn.hnorm", Transform::AddOne),
        ("shared_head_norm", Transform::AddOne),
        ("ssm_a", Transform::NegatedExp),
        ("ssm_conv1d", Transform::Squeeze),
        ("ffn_gate_inp_shexp", Transform::Squeeze),
    ],
    rearrange: tile_value_heads,
    rearranged: &[".linear_attn."],
    ..GgufFormat::named("qwen35")
};

pub const SPARSE_GGUF: GgufFormat = GgufFormat { architecture: "qwen35moe", keys: &KEYS, ..GGUF };

const SHARED_WIDTH: &str = "expert_shared_feed_forward_length";
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
const INTERVAL: &str = "full_attention_interval";
/// GGUF's order of value heads cannot be undone: it runs through the blocks of `out_proj`.
const IS_TILED: &str = "linear_value_heads_are_tiled";

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    pub layer_types: Vec<LayerType>,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    pub head_dim: usize,
    linear_num_key_heads: usize,
    linear_key_head_dim: usize,
    linear_num_value_heads: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
    #[serde(default)]
    linear_value_heads_are_tiled: bool,
    output_gate_type: Option<Gate>,
    rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    /// Other families are made of these layers too.
    #[serde(skip)]
    turns_along_axes: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Gate {
    Silu,
    Sigmoid,
}

impl Config {
    fn own(weights: &Weights) -> Result<Self> {
        Ok(Self { turns_along_axes: true, ..weights.config()? })
    }

    fn delta_heads(&self) -> DeltaHeads {
        let keys = [self.linear_num_key_heads, self.linear_key_head_dim];
        let mut heads = DeltaHeads::new(keys, [self.linear_num_value_heads, self.linear_value_head_dim]);
        heads.is_tiled = self.linear_value_heads_are_tiled;
        heads.has_sigmoid_gate = self.output_gate_type == Some(Gate::Sigmoid);
        heads
    }

    pub fn norm(&self, weights: Weights, width: usize) -> Result<Norm> {
        Norm::rms_plus_one(&weights, width, self.rms_norm_eps)
    }
}

#[derive(Deserialize)]
struct Sparse {
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
    norm_topk_prob: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    LinearAttention,
    #[serde(alias = "qwen_sparse_attention")]
    FullAttention,
}

struct Qwen {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    vocabulary: usize,
}

struct Block {
    norm: Norm,
    mixer: Mixer,
    mlp_norm: Norm,
    mlp: FeedForward,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum Mixer {
    Delta(DeltaNet),
    Attention { attention: Attention, gate: Linear },
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum FeedForward {
    Dense(Mlp),
    Sparse { experts: Experts, shared: Mlp, gate: Linear },
}

impl Block {
    fn load(weights: &Weights, config: &Config, mixer: Mixer) -> Result<Self> {
        let norm = |name| config.norm(weights.at(name), config.hidden_size);
        let mlp = feed_forward(&weights.at("mlp"), config)?;
        Ok(Self { norm: norm("input_layernorm")?, mixer, mlp_norm: norm("post_attention_layernorm")?, mlp })
    }
}

impl HeadBlock for Block {
    fn mix(&self, x: Tensor<2>, step: &Step) -> Tensor<2> {
        match &self.mixer {
            Mixer::Delta(delta_net) => delta_net.residual(x, &self.norm, step),
            Mixer::Attention { attention, gate } => {
                let mixed = attention.attend(attention.project(x.clone(), &self.norm), step);
                attention.output().forward_plus(gate.gate(x.clone(), &self.norm, mixed, None), x)
            }
        }
    }

    fn feed_forward(&self, x: Tensor<2>, step: &Step) -> Tensor<2> {
        match &self.mlp {
            FeedForward::Dense(mlp) => mlp.residual(x, &self.mlp_norm),
            FeedForward::Sparse { experts, shared, gate } => {
                experts.residual_with(x.clone(), &self.mlp_norm, step, |routed| {
                    gate.gate(x.clone(), &self.mlp_norm, shared.forward(x, &self.mlp_norm), routed)
                })
            }
        }
    }
}

impl Model for Qwen {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let mut x = step.embed(&self.embedding, tokens);
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.feed_forward(block.mix(x, step), step);
            step.after_layer(layer, &x);
        }
        self.head.forward_normed(step.sampled_rows(x), &self.norm)
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    fn embedding_width(&self) -> Option<usize> {
        Some(self.embedding.width())
    }

    fn vision(&self) -> Option<Vision> {
        Some(vision::QWEN)
    }

    fn ends(&self) -> Option<Ends<'_>> {
        Some(Ends { embedding: &self.embedding, output: &self.head })
    }

    fn load_head(&self, weights: &Weights) -> Result<Option<Box<dyn Head>>> {
        let config = Config::own(weights)?;
        let like = config.layer_types.iter().position(|&kind| kind == LayerType::FullAttention).unwrap_or(0);
        let block =
            |own: &Weights| Block::load(own, &config, attention(&own.at("self_attn"), &config, like)?);
        let norm = |weights: Weights| config.norm(weights, config.hidden_size);
        MultiTokenHead::load(weights, self.blocks.len(), config.hidden_size, norm, block)
    }
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config = Config::own(weights)?;
    let (width, vocabulary) = (config.hidden_size, config.vocab_size);
    let block = |layer: usize| {
        let weights = weights.at(format_args!("model.layers.{layer}"));
        Block::load(&weights, &config, mixer(&weights, &config, layer)?)
    };
    let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
    let blocks = (0..config.layer_types.len()).map(block).collect::<Result<_>>()?;
    let norm = config.norm(weights.at("model.norm"), width)?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    Ok(Box::new(Qwen { embedding, blocks, norm, head, vocabulary }))
}

pub fn mixer(weights: &Weights, config: &Config, layer: usize) -> Result<Mixer> {
    match config.layer_types[layer] {
        LayerType::LinearAttention => delta_net(&weights.at("linear_attn"), config),
        LayerType::FullAttention => attention(&weights.at("self_attn"), config, layer),
    }
}

/// Qwen3-Next keeps each key head's share of the inputs together. Some GGUF files join them end to end.
fn delta_net(weights: &Weights, config: &Config) -> Result<Mixer> {
    let (heads, has) = (config.delta_heads(), |name| weights.contains(&format!("{name}.weight")));
    let input = || {
        let (keys, values) = (heads.key_dim, heads.group() * heads.value_dim);
        let mut parts = if has("in_proj_qkvz") {
            Outputs::parts(heads.key_heads, [keys, keys, values, values])
                .map(|part| ("in_proj_qkvz", part))
                .into()
        } else if has("in_proj_qkv_and_z") {
            vec![("in_proj_qkv_and_z", heads.rates_at().into())]
        } else {
            vec![("in_proj_qkv", heads.mixed_width().into()), ("in_proj_z", heads.values_width().into())]
        };
        if has("in_proj_ba") {
            parts
                .extend(Outputs::parts(heads.key_heads, [heads.group(); 2]).map(|part| ("in_proj_ba", part)));
        } else if has("in_proj_b_and_a") {
            parts.push(("in_proj_b_and_a", (2 * heads.value_heads).into()));
        } else {
            parts.extend(["in_proj_b", "in_proj_a"].map(|name| (name, heads.value_heads.into())));
        }
        Linear::gather(weights, config.hidden_size, &parts)
    };
    DeltaNet::load(weights, heads, config.linear_conv_kernel_dim, config.rms_norm_eps, input)
        .map(Mixer::Delta)
}

/// In `q_proj`, each head's query is followed by its gate.
fn attention(weights: &Weights, config: &Config, layer: usize) -> Result<Mixer> {
    let (width, heads, head_dim) = (config.hidden_size, config.num_attention_heads, config.head_dim);
    let mut shape = AttentionShape::new(heads, config.num_key_value_heads, head_dim);
    shape.rotary = weights.rotary(head_dim, layer)?;
    if config.turns_along_axes {
        qwen3_vl::turn_along_axes(weights, &mut shape)?;
    }
    let ([queries, gates], (inner, keys)) = (Outputs::parts(heads, [head_dim; 2]), shape.widths());
    let parts = [("q_proj", queries), ("k_proj", keys.into()), ("v_proj", keys.into())];
    let (joined, output) =
        (Linear::gather(weights, width, &parts)?, Linear::load(&weights.at("o_proj"), inner, width)?);
    let [query, key] = ["q_norm", "k_norm"].map(|name| config.norm(weights.at(name), head_dim));
    let gate = Linear::gather(weights, width, &[("q_proj", gates)])?;
    let attention = Attention::new(weights, joined, output, shape)?.with_head_norms(query?, key?)?;
    Ok(Mixer::Attention { attention: attention.by_heads(&[&gate])?, gate })
}

pub fn feed_forward(weights: &Weights, config: &Config) -> Result<FeedForward> {
    let width = config.hidden_size;
    if !weights.contains("gate.weight") {
        return Mlp::load(weights, width, config.intermediate_size, Activation::Silu).map(FeedForward::Dense);
    }
    let sparse: Sparse = weights.config()?;
    let (inner, shared) = (sparse.moe_intermediate_size, sparse.shared_expert_intermediate_size);
    let mut shape =
        ExpertsShape::new(sparse.num_experts, sparse.num_experts_per_tok, inner, Activation::Silu);
    shape.normalizes = sparse.norm_topk_prob.unwrap_or(true);
    Ok(FeedForward::Sparse {
        experts: Experts::load(weights, width, shape)?,
        shared: Mlp::load(&weights.at("shared_expert"), width, shared, Activation::Silu)?,
        gate: Linear::load_unquantized(&weights.at("shared_expert_gate"), width, 1)?,
    })
}

/// Works out each layer's type.
fn complete(config: &mut formats::Config) -> formats::Result<()> {
    let layers = config.required::<u16>("num_hidden_layers")?;
    match config.get::<Vec<LayerType>>("layer_types")? {
        Some(types) if types.len() == usize::from(layers) => {}
        Some(_) => return Err(config.error("`layer_types` must have an entry for each layer")),
        None => {
            let interval = config.required::<NonZeroU16>(INTERVAL)?;
            set_layer_types(config, (1..=layers).map(|number| number % interval != 0));
        }
    }
    config.remove(INTERVAL);
    qwen3_vl::lift_sections(config)
}

/// Gives the head that predicts further tokens the names that it has in GGUF.
fn head_as_last_layer(
    config: &formats::Config,
    name: &str,
    shape: &[usize],
) -> formats::Result<Option<Vec<View>>> {
    const NAMES: [(&str, &str); 5] = [
        ("layers.0.", ""),
        ("fc.", "eh_proj."),
        ("pre_fc_norm_embedding.", "enorm."),
        ("pre_fc_norm_hidden.", "hnorm."),
        ("norm.", "shared_head.norm."),
    ];
    let Some(name) = name.strip_prefix("model.").unwrap_or(name).strip_prefix("mtp.") else {
        return Ok(None);
    };
    let layer: u16 = config.required("num_hidden_layers")?;
    let renamed = |(own, usual): &(&str, &str)| {
        Some(format!("model.layers.{layer}.{usual}{}", name.strip_prefix(own)?))
    };
    Ok(Some(NAMES.iter().filter_map(renamed).map(|name| View::renamed(name, shape)).collect()))
}

fn set_layer_types(config: &mut formats::Config, are_linear: impl Iterator<Item = bool>) {
    let kind = |is_linear| if is_linear { LayerType::LinearAttention } else { LayerType::FullAttention };
    config.set("layer_types", serde_json::json!(Vec::from_iter(are_linear.map(kind))));
}

fn read_gguf(keys: &GgufKeys, config: &mut formats::Config) -> formats::Result<()> {
    let heads: NonZeroU32 = keys.required("ssm.time_step_rank")?;
    config.set("linear_value_head_dim", keys.required::<u32>("ssm.inner_size")? / heads);
    config.set(INTERVAL, keys.get(INTERVAL)?.unwrap_or(4u32));
    if let Some(flags) = keys.get::<Vec<u8>>(RECURRENT_LAYERS)? {
        let layers = config.get("num_hidden_layers")?.unwrap_or(flags.len());
        set_layer_types(config, flags.iter().take(layers).map(|&flag| flag != 0));
    }
    // A model with experts has no use for the width of an MLP.
    if let (None, Some(width)) = (keys.get::<u32>("feed_forward_length")?, keys.get::<u32>(SHARED_WIDTH)?) {
        config.set("intermediate_size", width);
    }
    Ok(())
}

fn write_gguf(config: &formats::Config, file: &mut GgufWriter) -> formats::Result<()> {
    let own: Config = config.parse()?;
    let mut are_linear =
        Vec::from_iter(own.layer_types.iter().map(|&kind| kind == LayerType::LinearAttention));
    file.set("ssm.inner_size", own.delta_heads().values_width() as u32);
    file.set(INTERVAL, are_linear.iter().take_while(|&&is_linear| is_linear).count() as u32 + 1);
    are_linear.extend(vec![false; config.required("num_nextn_predict_layers")?]);
    file.set(RECURRENT_LAYERS, are_linear);
    qwen3_vl::write_sections(config, file)
}

/// Puts a tensor's value heads in the order in which they take the key heads in turn.
fn tile_value_heads(config: &formats::Config, name: &str, tensor: RawTensor) -> formats::Result<RawTensor> {
    let heads = config.parse::<Config>()?.delta_heads();
    let module = name.split_once(".linear_attn.").map_or("norm.weight", |(_, module)| module);
    if heads.is_tiled || module == "norm.weight" {
        return Ok(tensor);
    }
    let mut values = tensor.to_f32();
    // The values that hold each head once, and those among them that come before the first.
    let (period, first) = match module {
        "out_proj.weight" => (tensor.columns(), 0),
        "in_proj_qkv.weight" | "conv1d.weight" => {
            (values.len(), values.len() / heads.mixed_width() * 2 * heads.keys_width())
        }
        _ => (values.len(), 0),
    };
    for run in values.chunks_mut(period) {
        let (grouped, length) = (run[first..].to_vec(), (period - first) / heads.value_heads);
        for (place, head) in run[first..].chunks_mut(length).enumerate() {
            let source = place % heads.key_heads * heads.group() + place / heads.key_heads;
            head.copy_from_slice(&grouped[source * length..][..length]);
        }
    }
    Ok(RawTensor::of_f32(tensor.shape().into(), values.into_iter()))
}

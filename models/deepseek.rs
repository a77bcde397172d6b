//! DeepSeek-V2-Lite and GLM-4.7-Flash: latent attention, and after the first layers experts, some of which every token takes.

use std::num::NonZeroU32;

use burn::tensor::{Int, Tensor};
use portfire_formats::gguf::{GgufKeys, GgufWriter};
use portfire_formats::{self as formats, Format, GgufFormat, GgufKey, View};
use portfire_nn::{
    Activation, Embedding, Ends, Experts, ExpertsShape, Family, Head, HeadBlock, LatentAttention,
    LatentShape, Linear, Mlp, Model, MultiTokenHead, Norm, Result, Step, Weights,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::mixtral;

/// DeepSeek V2, where its experts are in one group. GLM's GGUF files are of this family too.
pub const DEEPSEEK_V2: Family = Family::decoder(FORMAT, load);

/// GLM-4.7-Flash.
pub const GLM4_MOE_LITE: Family = Family::decoder(
    Format {
        model_type: "glm4_moe_lite",
        defaults: Some(
            r#"{
                "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47,
                "num_attention_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 1, "n_routed_experts": 64,
                "num_experts_per_tok": 4, "n_shared_experts": 1, "moe_intermediate_size": 1536, "norm_topk_prob": true,
                "routed_scaling_factor": 1.8, "scoring_func": "sigmoid", "hidden_act": "silu", "rms_norm_eps": 1e-5,
                "max_position_embeddings": 202752, "tie_word_embeddings": false, "eos_token_id": 1
            }"#,
        ),
        gguf: Some(GgufFormat { matches: |_| false, ..GGUF }),
        ..FORMAT
    },
    load,
);

/// Once the settings are complete, `head_dim` is the part of a head that turns.
const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": 64,
            "n_shared_experts": 2, "moe_intermediate_size": 1407, "norm_topk_prob": false, "routed_scaling_factor": 1.0,
            "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "tie_word_embeddings": false,
            "eos_token_id": 2
        }"#,
    ),
    ignored: &["sliding_window", "layer_types", "num_key_value_heads"],
    fixed: &[("rope_interleave", "true")],
    aliases: &[("num_experts", "n_routed_experts")],
    complete,
    rotates_whole_heads: true,
    views,
    gguf: Some(GGUF),
    ..Format::named("deepseek_v2")
};

const GGUF: GgufFormat = GgufFormat {
    keys: &[
        GgufKey::Count("attention.kv_lora_rank", "kv_lora_rank"),
        GgufKey::Count("rope.dimension_count", "qk_rope_head_dim"),
        GgufKey::Count("expert_feed_forward_length", "moe_intermediate_size"),
        GgufKey::Count("expert_shared_count", "n_shared_experts"),
        mixtral::EXPERTS,
        mixtral::EXPERTS_USED,
    ],
    read: read_gguf,
    write: write_gguf,
    layer_modules: &[
        ("attn_q_a", "self_attn.q_a_proj"),
        ("attn_q_a_norm", "self_attn.q_a_layernorm"),
        ("attn_q_b", "self_attn.q_b_proj"),
        ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
        ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
        ("attn_kv_b", "self_attn.kv_b_proj"),
        ("attn_k_b", "self_attn.k_b_proj"),
        ("attn_v_b", "self_attn.v_b_proj"),
        ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
        ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
        ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
        ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ],
    ..GgufFormat::named("deepseek2")
};

/// Of the latent's and the queries' norms, whatever `rms_norm_eps` is.
const INNER_EPSILON: f32 = 1e-6;
const PREFERENCES: &str = "gate.e_score_correction_bias";
const GATING: &str = "expert_gating_func";
/// A tenth of `mscale_all_dim`.
const SHARPENING: &str = "rope.scaling.yarn_log_multiplier";

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    qk_rope_head_dim: usize,
    v_head_dim: usize,
    first_k_dense_replace: usize,
    num_experts: usize,
    num_experts_per_tok: usize,
    n_shared_experts: usize,
    moe_intermediate_size: usize,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
    scoring_func: Option<Scoring>,
    hidden_act: Activation,
    rms_norm_eps: f32,
    rope_scaling: Option<Yarn>,
    rope_parameters: Option<Yarn>,
    tie_word_embeddings: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Scoring {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy, Deserialize)]
struct Yarn {
    factor: Option<f32>,
    mscale_all_dim: Option<f32>,
}

impl Config {
    /// YaRN's `factor` and `mscale_all_dim`, where it sharpens the whole of each score.
    fn sharpening(&self) -> Option<(f32, f32)> {
        let yarn = self.rope_scaling.or(self.rope_parameters)?;
        yarn.factor.zip(yarn.mscale_all_dim.filter(|&weight| weight != 0.0))
    }
}

struct DeepSeek {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    vocabulary: usize,
}

struct Block {
    attention_norm: Norm,
    attention: LatentAttention,
    mlp_norm: Norm,
    /// Beside experts, it is those that are shared.
    mlp: Mlp,
    experts: Option<Experts>,
}

impl HeadBlock for Block {
    fn mix(&self, x: Tensor<2>, step: &Step) -> Tensor<2> {
        self.attention.residual(x, &self.attention_norm, step)
    }

    fn feed_forward(&self, x: Tensor<2>, step: &Step) -> Tensor<2> {
        let add_shared = |sum| self.mlp.forward_plus(x.clone(), &self.mlp_norm, sum);
        match &self.experts {
            Some(experts) => experts.residual_with(x.clone(), &self.mlp_norm, step, add_shared),
            None => add_shared(x.clone()),
        }
    }
}

impl Model for DeepSeek {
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

    fn ends(&self) -> Option<Ends<'_>> {
        Some(Ends { embedding: &self.embedding, output: &self.head })
    }

    fn load_head(&self, weights: &Weights) -> Result<Option<Box<dyn Head>>> {
        let (config, layers) = (weights.config::<Config>()?, self.blocks.len());
        let norm = |weights: Weights| Norm::rms(&weights, config.hidden_size, config.rms_norm_eps);
        MultiTokenHead::load(weights, layers, config.hidden_size, norm, |_| block(weights, &config, layers))
    }
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config: Config = weights.config()?;
    let (width, vocabulary) = (config.hidden_size, config.vocab_size);
    let embedding = Embedding::load(&weights.at("model.embed_tokens"), vocabulary, width)?;
    let blocks =
        (0..config.num_hidden_layers).map(|layer| block(weights, &config, layer)).collect::<Result<_>>()?;
    let norm = Norm::rms(&weights.at("model.norm"), width, config.rms_norm_eps)?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    Ok(Box::new(DeepSeek { embedding, blocks, norm, head, vocabulary }))
}

fn block(weights: &Weights, config: &Config, layer: usize) -> Result<Block> {
    let sharpness =
        config.sharpening().map_or(1.0, |(factor, weight)| 1.0 + 0.1 * weight * factor.max(1.0).ln());
    let shape = LatentShape {
        heads: config.num_attention_heads,
        query_rank: config.q_lora_rank,
        rank: config.kv_lora_rank,
        still_dim: config.qk_nope_head_dim,
        rotary: weights.rotary(config.qk_rope_head_dim, layer)?,
        value_dim: config.v_head_dim,
        scale: sharpness.powi(2) / (config.qk_nope_head_dim as f32 + config.qk_rope_head_dim as f32).sqrt(),
        epsilon: INNER_EPSILON,
    };
    let (weights, width) = (weights.at(format_args!("model.layers.{layer}")), config.hidden_size);
    let (norm, mlp) = (|name| Norm::rms(&weights.at(name), width, config.rms_norm_eps), weights.at("mlp"));
    let (attention_norm, mlp_norm) = (norm("input_layernorm")?, norm("post_attention_layernorm")?);
    let attention = LatentAttention::load(&weights.at("self_attn"), width, shape)?;
    let experts = (layer >= config.first_k_dense_replace).then(|| experts(&mlp, config)).transpose()?;
    let (mlp, inner) = match experts {
        Some(_) => {
            (mlp.at("shared_experts"), config.moe_intermediate_size.saturating_mul(config.n_shared_experts))
        }
        None => (mlp, config.intermediate_size),
    };
    Ok(Block {
        attention_norm,
        attention,
        mlp_norm,
        mlp: Mlp::load(&mlp, width, inner, config.hidden_act)?,
        experts,
    })
}

fn experts(weights: &Weights, config: &Config) -> Result<Experts> {
    let (count, active) = (config.num_experts, config.num_experts_per_tok);
    let mut shape = ExpertsShape::new(count, active, config.moe_intermediate_size, config.hidden_act);
    (shape.normalizes, shape.scale) = (config.norm_topk_prob, config.routed_scaling_factor);
    // GLM's first GGUF files do not say.
    let has_preferences = weights.contains(PREFERENCES);
    shape.is_sigmoid = config.scoring_func.map_or(has_preferences, |scoring| scoring == Scoring::Sigmoid);
    let experts = Experts::load(weights, config.hidden_size, shape)?;
    if has_preferences { experts.with_preferences(weights, PREFERENCES) } else { Ok(experts) }
}

fn complete(config: &mut formats::Config) -> formats::Result<()> {
    if config.get::<u32>("n_group")?.unwrap_or(1) > config.get("topk_group")?.unwrap_or(1) {
        return Err(
            config.error("`topk_group` is less than `n_group`, and a choice among groups is not supported")
        );
    }
    if let Some(kinds) = config.get::<Vec<String>>("mlp_layer_types")? {
        config.set("first_k_dense_replace", kinds.iter().take_while(|kind| *kind == "dense").count());
    }
    config.set("head_dim", config.required::<u32>("qk_rope_head_dim")?);
    Ok(())
}

/// Parts `kv_b_proj` as GGUF does.
fn views(config: &formats::Config, name: &str, shape: &[usize]) -> formats::Result<Option<Vec<View>>> {
    let count = |key| config.required::<u32>(key).map(|count| count as usize);
    let (Some(attention), &[rows, rank]) = (name.strip_suffix("kv_b_proj.weight"), shape) else {
        return Ok(None);
    };
    let (heads, keys, values) =
        (count("num_attention_heads")?, count("qk_nope_head_dim")?, count("v_head_dim")?);
    if heads.checked_mul(keys + values) != Some(rows) || heads == 0 {
        return Err(
            config.error(format!("{name}, {shape:?}, is not {heads} heads of {keys} and {values} values"))
        );
    }
    let head = (heads, (keys + values) * rank);
    Ok(Some(vec![
        View::new(format!("{attention}k_b_proj.weight"), 0, &[head, (rank, 1), (keys, rank)]),
        View::new(format!("{attention}v_b_proj.weight"), keys * rank, &[head, (values, rank), (rank, 1)]),
    ]))
}

fn read_gguf(keys: &GgufKeys, config: &mut formats::Config) -> formats::Result<()> {
    // Older files have `kv_b_proj` whole, and the heads' lengths under the usual keys.
    let length = |part: &str| {
        let usual = keys.required::<u32>(&format!("attention.{part}_length"))?;
        keys.get(&format!("attention.{part}_length_mla")).map(|own| own.unwrap_or(usual))
    };
    let turning: u32 = keys.required("rope.dimension_count")?;
    config.set("head_dim", turning);
    config.set("qk_nope_head_dim", length("key")?.saturating_sub(turning));
    config.set("v_head_dim", length("value")?);
    config.set("q_lora_rank", keys.get("attention.q_lora_rank")?.and_then(NonZeroU32::new).map(u32::from));
    config.set("first_k_dense_replace", keys.get("leading_dense_block_count")?.unwrap_or(0u32));
    config.set("norm_topk_prob", keys.get("expert_weights_norm")?.unwrap_or(false));
    config.set(
        "routed_scaling_factor",
        keys.get("expert_weights_scale")?.filter(|&it| it != 0.0).unwrap_or(1f32),
    );
    config.set("n_group", keys.get::<u32>("expert_group_count")?);
    config.set("topk_group", keys.get::<u32>("expert_group_used_count")?);
    let scoring = match keys.get(GATING)?.unwrap_or(0u32) {
        0 => Value::Null,
        1 => json!("softmax"),
        2 => json!("sigmoid"),
        _ => return Err(keys.error(GATING, "is neither a softmax nor a sigmoid")),
    };
    config.set("scoring_func", scoring);
    if let Some(weight) = keys.get::<f64>(SHARPENING)?.map(|tenth| 10.0 * tenth) {
        let factor: f64 = keys.required("rope.scaling.factor")?;
        config.set(
            "rope_scaling",
            json!({"rope_type": "yarn", "factor": factor, "mscale": weight, "mscale_all_dim": weight}),
        );
    }
    Ok(())
}

fn write_gguf(config: &formats::Config, file: &mut GgufWriter) -> formats::Result<()> {
    let own: Config = config.parse()?;
    for (key, count) in [
        ("attention.head_count_kv", 1),
        ("attention.key_length", own.kv_lora_rank + own.qk_rope_head_dim),
        ("attention.value_length", own.kv_lora_rank),
        ("attention.key_length_mla", own.qk_nope_head_dim + own.qk_rope_head_dim),
        ("attention.value_length_mla", own.v_head_dim),
        ("attention.q_lora_rank", own.q_lora_rank.unwrap_or(0)),
        ("leading_dense_block_count", own.first_k_dense_replace),
        (GATING, if own.scoring_func == Some(Scoring::Sigmoid) { 2 } else { 1 }),
    ] {
        file.set(key, count as u32);
    }
    file.set("expert_weights_norm", own.norm_topk_prob);
    file.set("expert_weights_scale", own.routed_scaling_factor);
    if let Some((_, weight)) = own.sharpening() {
        file.set(SHARPENING, 0.1 * weight);
        file.set("rope.scaling.attn_factor", 1f32);
    }
    Ok(())
}

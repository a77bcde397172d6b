//! `config.json`, under GGUF's keys.

use crate::family::{GEMMA3, GRANITE_MOE, PHI3, QWEN3_MOE};
use crate::gguf::{Architecture, Fields, GRANITE_SCALES};
use crate::{Activation, Config, RawTensor, Result, Rotary};

const COUNTS: [(&str, &str); 8] = [
    ("vocab_size", "vocab_size"),
    ("block_count", "num_hidden_layers"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.value_length", "head_dim"),
];

/// Adds the settings to `fields`, and gives those that GGUF keeps as tensors.
pub(super) fn state(
    config: &Config,
    architecture: &Architecture,
    fields: &mut Fields,
) -> Result<Vec<(&'static str, RawTensor)>> {
    let key = |name: &str| format!("{}.{name}", architecture.name);
    for (name, own) in COUNTS {
        fields.set(&key(name), config.required::<u32>(own)?);
    }
    fields.set(&key("context_length"), config.get("max_position_embeddings")?.unwrap_or(2048u32));
    fields.set(&key("attention.layer_norm_rms_epsilon"), config.get("rms_norm_eps")?.unwrap_or(1e-6f32));
    if config.family().has_experts {
        fields.set(&key("expert_count"), config.required::<u32>("num_experts")?);
        fields.set(&key("expert_used_count"), config.required::<u32>("num_experts_per_tok")?);
    }
    if architecture.model_type == QWEN3_MOE {
        fields.set(&key("expert_feed_forward_length"), config.required::<u32>("moe_intermediate_size")?);
    }
    if architecture.model_type == GRANITE_MOE {
        for (name, own, _) in GRANITE_SCALES {
            fields.set(&key(name), config.required::<f32>(own)?);
        }
    }

    let windows = (0..config.required("num_hidden_layers")?).map(|layer| config.window(layer));
    let windows = windows.collect::<Result<Vec<_>>>()?;
    let window = windows.iter().flatten().next().map(|&size| u32::try_from(size).unwrap_or(u32::MAX));
    if architecture.has_window && (window.is_some() || architecture.model_type == PHI3) {
        fields.set(&key("attention.sliding_window"), window.unwrap_or(0));
    }
    let global = windows.iter().position(Option::is_none);
    if architecture.model_type == GEMMA3 {
        if let Some(local) = windows.iter().position(Option::is_some) {
            fields.set(&key("attention.sliding_window_pattern"), global.unwrap_or(windows.len()) as u32 + 1);
            fields.set(&key("rope.freq_base_swa"), config.rope(local)?.theta()? as f32);
        }
        if let Some(cap) = config.get::<f32>("final_logit_softcapping")? {
            fields.set(&key("final_logit_softcapping"), cap);
        }
    }
    rope(config, global.unwrap_or(0), architecture, fields)
}

fn rope(
    config: &Config,
    layer: usize,
    architecture: &Architecture,
    fields: &mut Fields,
) -> Result<Vec<(&'static str, RawTensor)>> {
    let key = |name: &str| format!("{}.rope.{name}", architecture.name);
    let (rope, head_dim) = (config.rope(layer)?, config.required("head_dim")?);
    let (unscaled, rotary) = (rope.unscaled(head_dim)?, config.rotary(head_dim, layer)?);
    let divisors = |frequencies: &[f64]| {
        let divisors = unscaled.iter().zip(frequencies).map(|(unscaled, scaled)| (unscaled / scaled) as f32);
        RawTensor::of_f32(vec![unscaled.len()], divisors)
    };
    fields.set(&key("dimension_count"), 2 * unscaled.len() as u32);
    fields.set(&key("freq_base"), rope.theta()? as f32);
    // llama.cpp refuses these tensors in other architectures. Left out, they show as a difference.
    let (is_llama, is_phi) = (architecture.name == "llama", architecture.model_type == PHI3);
    if let Some((length, long)) = rotary.long.as_ref().filter(|_| is_llama || is_phi) {
        // Only in Phi does llama.cpp look for the tensors without being told.
        if is_llama {
            fields.set(&key("scaling.type"), "longrope");
        }
        fields.set(&key("scaling.original_context_length"), *length as u32);
        fields.set(&key("scaling.attn_factor"), rotary.factor);
        let short = divisors(&rotary.frequencies);
        return Ok(vec![("rope_factors_long.weight", divisors(long)), ("rope_factors_short.weight", short)]);
    }
    let kind = rope.kind()?;
    if matches!(kind, "linear" | "yarn") {
        fields.set(&key("scaling.type"), kind);
        fields.set(&key("scaling.factor"), rope.stretch()? as f32);
    }
    if kind == "yarn" {
        fields.set(&key("scaling.original_context_length"), rope.trained_context()? as u32);
    }
    let gain = rotary.factor / if kind == "yarn" { rope.sharpening(1.0)? as f32 } else { 1.0 };
    if gain != 1.0 {
        fields.set(&key("scaling.attn_factor"), gain);
    }
    // YaRN's `beta_fast`, `beta_slow` and `truncate` have keys, but llama.cpp would run another model: it
    // does not read them.
    let mut tensors = Vec::new();
    if let Some(stored) = &config.rope_divisors {
        tensors.push(("rope_freqs.weight", RawTensor::of_f32(vec![stored.len()], stored.iter().copied())));
    } else if kind == "llama3" && is_llama {
        tensors.push(("rope_freqs.weight", divisors(&rotary.frequencies)));
    }
    Ok(tensors)
}

/// What a model would do otherwise under the `written` settings than under its `own`.
pub(super) fn first_difference(own: &Config, written: &Config) -> Result<Option<String>> {
    let is_gemma = own.model_type() == GEMMA3;
    let key = if is_gemma { "hidden_activation" } else { "hidden_act" };
    if own.get(key)?.unwrap_or(Activation::Silu) != written.required(key)? {
        return Ok(Some(format!("`{key}`")));
    }
    const SCALAR: &str = "query_pre_attn_scalar";
    if is_gemma && own.get::<f32>(SCALAR)? != written.get(SCALAR)? {
        return Ok(Some(format!("`{SCALAR}`")));
    }
    const NORMALIZES: &str = "norm_topk_prob";
    if own.model_type() == QWEN3_MOE && own.get::<bool>(NORMALIZES)? != written.get(NORMALIZES)? {
        return Ok(Some(format!("`{NORMALIZES}`")));
    }
    let has_dense_layers = own.get("decoder_sparse_step")?.unwrap_or(1) > 1
        || own.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|layers| !layers.is_empty());
    if own.model_type() == QWEN3_MOE && has_dense_layers {
        return Ok(Some("dense layers".into()));
    }
    let head_dim = own.required("head_dim")?;
    for layer in 0..own.required("num_hidden_layers")? {
        if own.window(layer)? != written.window(layer)? {
            return Ok(Some(format!("sliding window in layer {layer}")));
        }
        if !agree(&own.rotary(head_dim, layer)?, &written.rotary(head_dim, layer)?) {
            return Ok(Some(format!("rotary scaling in layer {layer}")));
        }
    }
    Ok(None)
}

/// But for GGUF's rounding to f32.
fn agree(first: &Rotary, second: &Rotary) -> bool {
    let numbers = |rotary: &Rotary| {
        let (length, long) = rotary.long.clone().unwrap_or_default();
        [vec![rotary.factor.into(), length as f64], rotary.frequencies.clone(), long].concat()
    };
    let (first, second) = (numbers(first), numbers(second));
    first.len() == second.len() && first.iter().zip(second).all(|(a, b)| (a - b).abs() <= 1e-6 * a.abs())
}

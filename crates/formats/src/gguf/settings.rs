//! GGUF's settings, under the keys of `config.json`.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::Metadata;
use super::architecture::Architecture;
use super::rope;
use crate::family::{Family, GEMMA3, GRANITE_MOE, QWEN3_MOE};
use crate::stored::Tensors;
use crate::{Config, Error, Result};

/// Settings that change the result and have no translation, each with the values that mean "off".
const UNSUPPORTED: &[(&str, &[f64])] = &[
    ("expert_shared_count", &[0.0]),
    ("expert_shared_feed_forward_length", &[0.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
];

/// The same, for the settings that only Gemma has a translation of.
const GEMMA_ONLY: &[(&str, &[f64])] =
    &[("attention.sliding_window_pattern", &[]), ("final_logit_softcapping", &[0.0])];

/// Granite's settings, each with its key in `config.json` and the values that mean "off" in other models.
pub(crate) const GRANITE_SCALES: [(&str, &str, &[f64]); 4] = [
    ("attention.scale", "attention_multiplier", &[0.0]),
    ("embedding_scale", "embedding_multiplier", &[0.0, 1.0]),
    ("residual_scale", "residual_multiplier", &[0.0, 1.0]),
    ("logit_scale", "logits_scaling", &[0.0, 1.0]),
];

/// `tensors` are under their GGUF names. Those that are really settings are taken out.
pub(super) fn config(
    path: &Path,
    metadata: &Metadata,
    architecture: &Architecture,
    tensors: &mut Tensors,
) -> Result<Config> {
    let settings = Settings { path, metadata, prefix: architecture.name };
    let width = settings.required("embedding_length", count)?;
    let heads = settings.required("attention.head_count", count)?;
    let head_dim = settings.optional("attention.key_length", count)?.unwrap_or(width / heads);
    settings.refuse_unsupported(architecture, head_dim)?;
    let Some(&vocabulary) = tensors.get("token_embd.weight").and_then(|table| table.info.shape.first())
    else {
        return Err(Error::file(path, "has no token_embd.weight, so it is not a whole model"));
    };
    let layers = settings.required("block_count", count)?;
    let window = settings.optional("attention.sliding_window", Metadata::integer)?.filter(|&size| size != 0);
    let values = [
        ("model_type", json!(architecture.model_type)),
        ("hidden_act", json!(architecture.activation)),
        ("vocab_size", json!(vocabulary)),
        ("hidden_size", json!(width)),
        ("intermediate_size", json!(settings.required("feed_forward_length", count)?)),
        ("num_hidden_layers", json!(layers)),
        ("num_attention_heads", json!(heads)),
        ("num_key_value_heads", json!(settings.optional("attention.head_count_kv", count)?.unwrap_or(heads))),
        ("head_dim", json!(head_dim)),
        ("max_position_embeddings", json!(settings.required("context_length", count)?)),
        ("rms_norm_eps", json!(settings.required("attention.layer_norm_rms_epsilon", finite)?)),
        ("sliding_window", json!(window)),
        ("tie_word_embeddings", json!(!tensors.contains_key("output.weight"))),
        ("attention_bias", json!(tensors.contains_key("blk.0.attn_q.bias"))),
        ("mlp_bias", json!(tensors.contains_key("blk.0.ffn_up.bias"))),
        ("bos_token_id", json!(metadata.integer("tokenizer.ggml.bos_token_id"))),
        ("eos_token_id", json!(metadata.integer("tokenizer.ggml.eos_token_id"))),
    ];
    let mut values = Map::from_iter(values.map(|(key, value)| (key.into(), value)));
    values.extend(rope::settings(&settings, head_dim, tensors)?);
    if architecture.model_type == GEMMA3 {
        // The file lacks the queries' scale. Like llama.cpp, we know the 27B model by its depth.
        let scalar = if layers == 62 { width / heads } else { head_dim };
        values.insert("query_pre_attn_scalar".into(), scalar.into());
        values.extend(settings.gemma(window.is_some())?);
    }
    if Family::of(architecture.model_type).has_experts {
        values.extend(settings.experts(architecture)?);
    }
    let mut config = Config::new(path, values)?;
    config.rope_divisors = rope::take_factors(path, tensors, "rope_freqs.weight")?;
    config.rope_gain = rope::gain(&settings)?;
    Ok(config)
}

pub(super) fn count(metadata: &Metadata, key: &str) -> Option<u32> {
    metadata.integer(key)?.try_into().ok().filter(|&count| count > 0)
}

pub(super) fn finite(metadata: &Metadata, key: &str) -> Option<f64> {
    metadata.float(key).filter(|value| value.is_finite())
}

pub(super) type Entries = Vec<(String, Value)>;

/// The keys under an architecture's prefix.
pub(super) struct Settings<'a> {
    pub path: &'a Path,
    metadata: &'a Metadata,
    prefix: &'a str,
}

type Getter<'a, T> = fn(&'a Metadata, &str) -> Option<T>;

impl<'a> Settings<'a> {
    /// A value that `get` does not accept is an error, so that it never passes for a missing one.
    pub fn optional<T>(&self, key: &str, get: Getter<'a, T>) -> Result<Option<T>> {
        let whole_key = format!("{}.{key}", self.prefix);
        match get(self.metadata, &whole_key) {
            None if self.metadata.contains(&whole_key) => Err(self.error(key, "has an unsupported value")),
            value => Ok(value),
        }
    }

    pub fn required<T>(&self, key: &str, get: Getter<'a, T>) -> Result<T> {
        self.optional(key, get)?.ok_or_else(|| self.error(key, "is missing"))
    }

    fn error(&self, key: &str, problem: &str) -> Error {
        Error::setting(self.path, format!("`{}.{key}` {problem}", self.prefix))
    }

    /// Refuses each key that holds anything but one of its values.
    pub fn refuse(&self, settings: &[(&str, &[f64])]) -> Result<()> {
        for &(key, off) in settings {
            if let Some(value) = self.optional(key, finite)?.filter(|value| !off.contains(value)) {
                return Err(self.error(key, &format!("is {value}, and that setting is not supported")));
            }
        }
        Ok(())
    }

    fn refuse_unsupported(&self, architecture: &Architecture, head_dim: u32) -> Result<()> {
        self.refuse(UNSUPPORTED)?;
        self.refuse(&[("attention.value_length", &[head_dim.into()])])?;
        if architecture.model_type != GEMMA3 {
            self.refuse(GEMMA_ONLY)?;
        }
        if architecture.model_type != GRANITE_MOE {
            self.refuse(&GRANITE_SCALES.map(|(key, _, off)| (key, off)))?;
        }
        if !Family::of(architecture.model_type).has_experts {
            self.refuse(&[("expert_count", &[0.0])])?;
        }
        if !architecture.has_window {
            self.refuse(&[("attention.sliding_window", &[0.0])])?;
        }
        if !Family::of(architecture.model_type).rotates_part {
            self.refuse(&[("rope.dimension_count", &[head_dim.into()])])?;
        }
        if self.optional("attention.causal", Metadata::flag)? == Some(false) {
            return Err(self.error("attention.causal", "is false, which is not supported"));
        }
        Ok(())
    }

    fn experts(&self, architecture: &Architecture) -> Result<Entries> {
        let mut values = vec![
            ("num_experts".into(), json!(self.required("expert_count", count)?)),
            ("num_experts_per_tok".into(), json!(self.required("expert_used_count", count)?)),
        ];
        if architecture.model_type == QWEN3_MOE {
            let inner = self.required("expert_feed_forward_length", count)?;
            // The file does not say whether weights are normalised. llama.cpp always does it.
            values.extend([
                ("moe_intermediate_size".into(), json!(inner)),
                ("norm_topk_prob".into(), json!(true)),
            ]);
        }
        if architecture.model_type == GRANITE_MOE {
            for (key, own, _) in GRANITE_SCALES {
                values.push((own.into(), json!(self.required(key, finite)?)));
            }
        }
        Ok(values)
    }

    fn gemma(&self, has_window: bool) -> Result<Entries> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let layers = match self.metadata.integers(&format!("{}.{PATTERN}", self.prefix)) {
            _ if !has_window => ("sliding_window_pattern", json!(1)),
            Some(flags) => {
                let kind = |&slides: &i64| if slides == 0 { "full_attention" } else { "sliding_attention" };
                ("layer_types", flags.iter().map(kind).collect())
            }
            None => ("sliding_window_pattern", json!(self.optional(PATTERN, count)?)),
        };
        let cap = self.optional("final_logit_softcapping", finite)?.filter(|&cap| cap != 0.0);
        let values = [
            layers,
            ("final_logit_softcapping", json!(cap)),
            // Ollama's files keep the two bases under keys of their own, and no default is safe for those.
            ("rope_theta", json!(self.required("rope.freq_base", finite)?)),
            ("rope_local_base_freq", json!(self.optional("rope.freq_base_swa", finite)?)),
        ];
        Ok(values.map(|(key, value)| (key.into(), value)).into())
    }
}

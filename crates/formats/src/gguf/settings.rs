//! GGUF's settings, under the keys of `config.json`.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::Metadata;
use super::architecture::Architecture;
use crate::stored::Tensors;
use crate::{Config, Error, Result};

/// Settings that change the result and have no translation, each with the values that mean "off".
const UNSUPPORTED: &[(&str, &[f64])] = &[
    ("expert_count", &[0.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attention.sliding_window_pattern", &[]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("rope.scaling.attn_factor", &[1.0]),
];

/// `tensors` are under their GGUF names.
pub(super) fn config(
    path: &Path,
    metadata: &Metadata,
    architecture: &Architecture,
    tensors: &Tensors,
) -> Result<Config> {
    let settings = Settings { path, metadata, prefix: architecture.name };
    let width = settings.required("embedding_length", count)?;
    let heads = settings.required("attention.head_count", count)?;
    let head_dim = settings.optional("attention.key_length", count)?.unwrap_or(width / heads);
    settings.refuse_unsupported(head_dim)?;
    let Some(&vocabulary) = tensors.get("token_embd.weight").and_then(|table| table.info.shape.first())
    else {
        return Err(Error::file(path, "has no token_embd.weight, so it is not a whole model"));
    };
    let window = settings.optional("attention.sliding_window", Metadata::integer)?;
    let values = [
        ("model_type", json!(architecture.model_type)),
        ("hidden_act", json!(architecture.activation)),
        ("vocab_size", json!(vocabulary)),
        ("hidden_size", json!(width)),
        ("intermediate_size", json!(settings.required("feed_forward_length", count)?)),
        ("num_hidden_layers", json!(settings.required("block_count", count)?)),
        ("num_attention_heads", json!(heads)),
        ("num_key_value_heads", json!(settings.optional("attention.head_count_kv", count)?.unwrap_or(heads))),
        ("head_dim", json!(head_dim)),
        ("max_position_embeddings", json!(settings.required("context_length", count)?)),
        ("rms_norm_eps", json!(settings.required("attention.layer_norm_rms_epsilon", finite)?)),
        ("rope_theta", json!(settings.optional("rope.freq_base", finite)?)),
        ("rope_scaling", settings.rope_scaling()?),
        ("sliding_window", json!(window.filter(|&size| size != 0))),
        ("tie_word_embeddings", json!(!tensors.contains_key("output.weight"))),
        ("attention_bias", json!(tensors.contains_key("blk.0.attn_q.bias"))),
        ("mlp_bias", json!(tensors.contains_key("blk.0.ffn_up.bias"))),
        ("bos_token_id", json!(metadata.integer("tokenizer.ggml.bos_token_id"))),
        ("eos_token_id", json!(metadata.integer("tokenizer.ggml.eos_token_id"))),
    ];
    Config::new(path, Map::from_iter(values.map(|(key, value)| (key.into(), value))))
}

fn count(metadata: &Metadata, key: &str) -> Option<u32> {
    metadata.integer(key)?.try_into().ok().filter(|&count| count > 0)
}

fn finite(metadata: &Metadata, key: &str) -> Option<f64> {
    metadata.float(key).filter(|value| value.is_finite())
}

/// The keys under an architecture's prefix.
struct Settings<'a> {
    path: &'a Path,
    metadata: &'a Metadata,
    prefix: &'a str,
}

type Getter<'a, T> = fn(&'a Metadata, &str) -> Option<T>;

impl<'a> Settings<'a> {
    /// A value that `get` does not accept is an error, so that it never passes for a missing one.
    fn optional<T>(&self, key: &str, get: Getter<'a, T>) -> Result<Option<T>> {
        let whole_key = format!("{}.{key}", self.prefix);
        match get(self.metadata, &whole_key) {
            None if self.metadata.contains(&whole_key) => Err(self.error(key, "has an unsupported value")),
            value => Ok(value),
        }
    }

    fn required<T>(&self, key: &str, get: Getter<'a, T>) -> Result<T> {
        self.optional(key, get)?.ok_or_else(|| self.error(key, "is missing"))
    }

    fn error(&self, key: &str, problem: &str) -> Error {
        Error::setting(self.path, format!("`{}.{key}` {problem}", self.prefix))
    }

    fn refuse_unsupported(&self, head_dim: u32) -> Result<()> {
        for &(key, off) in UNSUPPORTED {
            if let Some(value) = self.optional(key, finite)?.filter(|value| !off.contains(value)) {
                return Err(self.error(key, &format!("is {value}, and that setting is not supported")));
            }
        }
        for key in ["attention.value_length", "rope.dimension_count"] {
            if let Some(size) = self.optional(key, count)?.filter(|&size| size != head_dim) {
                return Err(
                    self.error(key, &format!("is {size}; only the head's size, {head_dim}, is supported"))
                );
            }
        }
        if self.optional("attention.causal", Metadata::flag)? == Some(false) {
            return Err(self.error("attention.causal", "is false, which is not supported"));
        }
        Ok(())
    }

    /// As llama.cpp reads it: a factor with no type is linear, and a factor of zero is none.
    fn rope_scaling(&self) -> Result<Value> {
        let factor = self.optional("rope.scaling.factor", finite)?;
        let factor = factor.or(self.optional("rope.scale_linear", finite)?).filter(|&factor| factor != 0.0);
        Ok(match (self.optional("rope.scaling.type", Metadata::string)?.unwrap_or("linear"), factor) {
            ("none", _) | ("linear", None) => Value::Null,
            (kind, factor) => json!({ "rope_type": kind, "factor": factor }),
        })
    }
}

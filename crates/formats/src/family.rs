//! What `transformers` knows of each family without being told: its defaults and its tensors' names.

use serde_json::{Map, Value, json};

pub(crate) const GEMMA3: &str = "gemma3_text";
pub(crate) const GRANITE_MOE: &str = "granitemoe";
pub(crate) const QWEN3_MOE: &str = "qwen3_moe";
pub(crate) const PHI3: &str = "phi3";

pub(crate) struct Family {
    model_types: &'static [&'static str],
    /// For keys that are missing. A null stays a null: it often means "none", where the default does not.
    defaults: fn() -> Value,
    /// Keys that other families obey and this one does not.
    ignored: &'static [&'static str],
    /// Keys that make it another model, each with the only value that is supported, as JSON.
    fixed: &'static [(&'static str, &'static str)],
    /// The usual keys, each with the family's own spelling of it.
    aliases: &'static [(&'static str, &'static str)],
    /// Whether `partial_rotary_factor` applies.
    pub rotates_part: bool,
    pub rope_theta: f64,
    pub has_experts: bool,
    /// The family's own words in its tensors' names, each with the usual one.
    synonyms: &'static [(&'static str, &'static str)],
    /// What some checkpoints put before a tensor's name, and what stands for it. The first match counts.
    prefixes: &'static [(&'static str, &'static str)],
    /// Top-level modules that play no part in generating or embedding text.
    left_out: &'static [&'static str],
    /// The endings of stored tables that follow from the settings.
    tables: &'static [&'static str],
    /// The matrix that a tied head shares.
    pub embeddings: &'static str,
}

/// A user's own architecture is taken at its word.
const UNKNOWN: Family = Family {
    model_types: &[],
    defaults: || json!({}),
    ignored: &[],
    fixed: &[],
    aliases: &[],
    rotates_part: true,
    rope_theta: 10_000.0,
    has_experts: false,
    synonyms: &[],
    prefixes: &[],
    left_out: &[],
    tables: &[".rotary_emb.inv_freq", ".position_ids"],
    embeddings: "model.embed_tokens.weight",
};

const SPARSE: Family = Family {
    ignored: &["layer_types", "max_window_layers"],
    aliases: &[("num_experts", "num_local_experts")],
    rotates_part: false,
    has_experts: true,
    ..UNKNOWN
};

const FAMILIES: &[Family] = &[
    Family { model_types: &["llama"], rotates_part: false, ..UNKNOWN },
    Family {
        model_types: &["mistral"],
        defaults: || json!({ "sliding_window": 4096, "num_key_value_heads": 8 }),
        rotates_part: false,
        ..UNKNOWN
    },
    Family {
        model_types: &[GEMMA3],
        defaults: || {
            json!({
                "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
                "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                "head_dim": 256, "query_pre_attn_scalar": 256, "attention_bias": false,
                "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
                "max_position_embeddings": 131_072, "sliding_window": 4096,
                "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1,
            })
        },
        ignored: &["attn_logit_softcapping", "use_sliding_window", "max_window_layers"],
        fixed: &[("use_bidirectional_attention", "false")],
        rotates_part: false,
        prefixes: &[
            ("language_model.model.", "model."),
            ("language_model.lm_head.", "lm_head."),
            ("language_model.", "model."),
            ("model.language_model.model.", "model."),
            ("model.language_model.", "model."),
        ],
        left_out: &["vision_tower.", "multi_modal_projector."],
        ..UNKNOWN
    },
    Family { model_types: &["qwen2"], defaults: qwen_defaults, rotates_part: false, ..UNKNOWN },
    Family {
        model_types: &["qwen3"],
        defaults: || {
            let mut defaults = qwen_defaults();
            defaults["head_dim"] = 128.into();
            defaults["attention_bias"] = false.into();
            defaults
        },
        rotates_part: false,
        ..UNKNOWN
    },
    Family {
        model_types: &["mixtral"],
        defaults: || {
            json!({
                "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
                "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072,
            })
        },
        rope_theta: 1e6,
        synonyms: &[
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w3.", ".up_proj."),
            (".w2.", ".down_proj."),
        ],
        ..SPARSE
    },
    Family {
        model_types: &[QWEN3_MOE],
        defaults: || {
            json!({
                "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8,
                "moe_intermediate_size": 768, "norm_topk_prob": false, "max_position_embeddings": 32768,
                "use_sliding_window": false, "sliding_window": 4096,
            })
        },
        ..SPARSE
    },
    Family {
        model_types: &[GRANITE_MOE],
        defaults: || {
            json!({
                "num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1.0,
                "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
            })
        },
        ignored: &["layer_types", "sliding_window"],
        synonyms: &[
            (".block_sparse_moe.", ".mlp."),
            (".input_linear.", ".experts.gate_up_proj."),
            (".output_linear.", ".experts.down_proj."),
            (".router.layer.", ".gate."),
            (".router.", ".gate."),
        ],
        ..SPARSE
    },
    Family {
        model_types: &[PHI3],
        defaults: || {
            json!({
                "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
                "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-5,
                "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                "tie_word_embeddings": false, "bos_token_id": 1, "eos_token_id": 32000,
            })
        },
        ignored: &["layer_types", "use_sliding_window", "max_window_layers"],
        ..UNKNOWN
    },
    Family {
        model_types: &["bert"],
        defaults: || {
            json!({
                "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072,
                "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_act": "gelu",
                "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2,
            })
        },
        fixed: &[
            ("position_embedding_type", "\"absolute\""),
            ("is_decoder", "false"),
            ("add_cross_attention", "false"),
        ],
        prefixes: &[("bert.", "")],
        left_out: &["pooler.", "cls."],
        ..UNKNOWN
    },
    Family {
        model_types: &["whisper"],
        defaults: || json!({ "activation_function": "gelu", "tie_word_embeddings": true }),
        fixed: &[("scale_embedding", "false")],
        prefixes: &[
            ("proj_out.", "lm_head."),
            ("encoder.", "model.encoder."),
            ("decoder.", "model.decoder."),
        ],
        embeddings: "model.decoder.embed_tokens.weight",
        ..UNKNOWN
    },
    Family {
        model_types: &["gpt2"],
        defaults: || {
            json!({
                "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
                "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
                "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
                "tie_word_embeddings": true, "bos_token_id": 50256, "eos_token_id": 50256,
            })
        },
        aliases: &[
            ("hidden_size", "n_embd"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "n_positions"),
        ],
        prefixes: &[("transformer.", "")],
        tables: &[".attn.bias", ".attn.masked_bias"],
        embeddings: "wte.weight",
        ..UNKNOWN
    },
];

fn qwen_defaults() -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "tie_word_embeddings": false,
    })
}

impl Family {
    pub fn of(model_type: &str) -> &'static Self {
        FAMILIES.iter().find(|family| family.model_types.contains(&model_type)).unwrap_or(&UNKNOWN)
    }

    /// Makes `settings` say what the family would do with them. The error is a setting that is refused.
    pub fn complete(&self, settings: &mut Map<String, Value>) -> Result<(), String> {
        if let Value::Object(defaults) = (self.defaults)() {
            for (key, default) in defaults {
                settings.entry(key).or_insert(default);
            }
        }
        settings.retain(|key, value| !value.is_null() && !self.ignored.contains(&key.as_str()));
        for &(key, supported) in self.fixed {
            if let Some(value) = settings.get(key).map(Value::to_string).filter(|value| value != supported) {
                return Err(format!("`{key}` is {value}; only {supported} is supported"));
            }
        }
        for &(usual, own) in self.aliases {
            if let Some(value) = settings.get(usual).or(settings.get(own)).cloned() {
                settings.extend([(usual.into(), value.clone()), (own.into(), value)]);
            }
        }
        if !self.model_types.is_empty() {
            derive_heads(settings);
        }
        Ok(())
    }

    /// A stored tensor's usual name, or `None` if it is no weight of the text model.
    pub fn weight_name(&self, stored: &str) -> Option<String> {
        let renamed =
            self.prefixes.iter().find_map(|(from, to)| Some([to, stored.strip_prefix(from)?].concat()));
        let name = renamed.unwrap_or_else(|| stored.into());
        let module = name.strip_prefix("model.").unwrap_or(&name);
        let is_weight = !self.left_out.iter().any(|start| module.starts_with(start))
            && !self.tables.iter().any(|ending| name.ends_with(ending));
        // TensorFlow's words, which the oldest checkpoints keep.
        let oldest = [("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")];
        let synonyms = oldest.iter().chain(self.synonyms);
        is_weight.then(|| synonyms.fold(name, |name, (own, usual)| name.replace(own, usual)))
    }
}

/// Unless it is said otherwise, the heads share the width and each has its own keys.
fn derive_heads(settings: &mut Map<String, Value>) {
    let number = |key| settings.get(key).and_then(Value::as_u64);
    if let (Some(width), Some(heads @ 1..)) = (number("hidden_size"), number("num_attention_heads")) {
        settings.entry("head_dim").or_insert((width / heads).into());
        settings.entry("num_key_value_heads").or_insert(heads.into());
    }
}

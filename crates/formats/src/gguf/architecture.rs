//! How llama.cpp's converter renames and reorders each architecture's tensors.

use std::path::Path;

use super::Metadata;
use crate::error::list;
use crate::family::{GEMMA3, GRANITE_MOE, PHI3, QWEN3_MOE};
use crate::stored::{Stored, Tensors};
use crate::{Config, DType, Error, Result, TensorInfo};

pub(crate) struct Architecture {
    /// The value of `general.architecture`, and the prefix of its settings.
    pub name: &'static str,
    pub model_type: &'static str,
    pub activation: &'static str,
    /// GGUF's and Hugging Face's names for the modules of a layer.
    layer_modules: &'static [(&'static str, &'static str)],
    /// The modules whose rows were reordered so that RoPE pairs neighbours.
    interleaved: &'static [&'static str],
    /// Whether the file holds `1 + w` for each norm's weight `w`.
    norms_plus_one: bool,
    /// Whether the converter records a sliding window.
    pub has_window: bool,
}

const LLAMA: Architecture = Architecture {
    name: "llama",
    model_type: "llama",
    activation: "silu",
    layer_modules: &[
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_q_norm", "self_attn.q_norm"),
        ("attn_k_norm", "self_attn.k_norm"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
        ("ffn_gate_inp", "mlp.gate"),
        ("ffn_gate_exps", "mlp.experts.gate_proj"),
        ("ffn_up_exps", "mlp.experts.up_proj"),
        ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
        ("ffn_down_exps", "mlp.experts.down_proj"),
    ],
    interleaved: &["attn_q", "attn_k"],
    norms_plus_one: false,
    has_window: true,
};

/// A `llama` that has experts.
const MIXTRAL: Architecture = Architecture { model_type: "mixtral", ..LLAMA };

const ARCHITECTURES: &[Architecture] = &[
    LLAMA,
    Architecture { name: "granitemoe", model_type: GRANITE_MOE, has_window: false, ..LLAMA },
    Architecture { name: "qwen3moe", model_type: QWEN3_MOE, interleaved: &[], has_window: false, ..LLAMA },
    Architecture {
        name: "gemma3",
        model_type: GEMMA3,
        activation: "gelu_pytorch_tanh",
        layer_modules: &[
            ("attn_norm", "input_layernorm"),
            ("attn_q", "self_attn.q_proj"),
            ("attn_k", "self_attn.k_proj"),
            ("attn_v", "self_attn.v_proj"),
            ("attn_q_norm", "self_attn.q_norm"),
            ("attn_k_norm", "self_attn.k_norm"),
            ("attn_output", "self_attn.o_proj"),
            ("post_attention_norm", "post_attention_layernorm"),
            ("ffn_norm", "pre_feedforward_layernorm"),
            ("ffn_gate", "mlp.gate_proj"),
            ("ffn_up", "mlp.up_proj"),
            ("ffn_down", "mlp.down_proj"),
            ("post_ffw_norm", "post_feedforward_layernorm"),
        ],
        interleaved: &[],
        norms_plus_one: true,
        has_window: true,
    },
    Architecture { name: "qwen2", model_type: "qwen2", interleaved: &[], has_window: false, ..LLAMA },
    Architecture { name: "qwen3", model_type: "qwen3", interleaved: &[], has_window: false, ..LLAMA },
    Architecture {
        name: "phi3",
        model_type: PHI3,
        layer_modules: &[
            ("attn_norm", "input_layernorm"),
            ("attn_qkv", "self_attn.qkv_proj"),
            ("attn_output", "self_attn.o_proj"),
            ("ffn_norm", "post_attention_layernorm"),
            ("ffn_up", "mlp.gate_up_proj"),
            ("ffn_down", "mlp.down_proj"),
        ],
        interleaved: &[],
        ..LLAMA
    },
];

const OUTER_MODULES: &[(&str, &str)] =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

impl Architecture {
    pub fn of(path: &Path, metadata: &Metadata) -> Result<&'static Self> {
        let Some(name) = metadata.string("general.architecture") else {
            return Err(Error::setting(path, "`general.architecture` is missing"));
        };
        if name == MIXTRAL.name && metadata.integer("llama.expert_count").is_some_and(|count| count > 0) {
            return Ok(&MIXTRAL);
        }
        ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = list(ARCHITECTURES.iter().map(|known| known.name));
            let problem = format!("the architecture `{name}` is not supported in GGUF; supported: {known}");
            Error::setting(path, problem)
        })
    }

    /// The architecture that a model is written as, if llama.cpp has one for it.
    pub fn for_model_type(model_type: &str) -> Option<&'static Self> {
        let model_type = if model_type == "mistral" { LLAMA.model_type } else { model_type };
        ARCHITECTURES.iter().chain([&MIXTRAL]).find(|known| known.model_type == model_type)
    }

    pub fn is_interleaved(&self, gguf_name: &str) -> bool {
        layer_parts(gguf_name).is_some_and(|(_, module, _)| self.interleaved.contains(&module))
    }

    pub fn is_plus_one(&self, gguf_name: &str) -> bool {
        self.norms_plus_one && gguf_name.ends_with("norm.weight")
    }

    /// The inverse of [`rename`](Self::rename).
    pub fn gguf_name(&self, name: &str) -> Option<String> {
        let find = |table: &'static [(&str, &str)], module| Some(table.iter().find(|row| row.1 == module)?.0);
        let (module, parameter) = name.rsplit_once('.')?;
        Some(match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
            Some((layer, module)) => format!("blk.{layer}.{}.{parameter}", find(self.layer_modules, module)?),
            None => format!("{}.{parameter}", find(OUTER_MODULES, module)?),
        })
    }

    /// A tensor that the tables lack keeps its name, for the model to use or refuse.
    pub fn translate(&self, tensors: Tensors, config: &Config) -> Result<Tensors> {
        let head_dim = config.get("head_dim")?.unwrap_or(0);
        let mut translated = Tensors::new();
        for (name, mut stored) in tensors {
            if self.is_interleaved(&name) {
                if !holds_whole_heads(&stored, head_dim) {
                    let shape = &stored.info.shape;
                    return Err(
                        config.error(format!("{name}, {shape:?}, is not made of heads of {head_dim}"))
                    );
                }
                stored.interleaved_head = Some(head_dim);
            }
            if self.is_plus_one(&name) {
                if stored.info.dtype != DType::F32 {
                    return Err(config.error(format!("{name} is {}; a norm must be F32", stored.info.dtype)));
                }
                stored.plus_one = true;
            }
            let name = self.rename(&name).unwrap_or(name);
            if translated.insert(name.clone(), stored).is_some() {
                return Err(config.error(format!("two tensors stand for {name}")));
            }
        }
        Ok(translated)
    }

    fn rename(&self, name: &str) -> Option<String> {
        let find = |table: &'static [(&str, &str)], module| Some(table.iter().find(|row| row.0 == module)?.1);
        if let Some((layer, module, parameter)) = layer_parts(name) {
            let module = find(self.layer_modules, module)?;
            // Mixtral's first files have a tensor for each expert: `ffn_up.7.weight`.
            return Some(match module.strip_prefix("mlp.").zip(parameter.split_once('.')) {
                Some((matrix, (expert, parameter))) => {
                    format!("model.layers.{layer}.mlp.experts.{expert}.{matrix}.{parameter}")
                }
                None => format!("model.layers.{layer}.{module}.{parameter}"),
            });
        }
        let (module, parameter) = name.split_once('.')?;
        Some(format!("{}.{parameter}", find(OUTER_MODULES, module)?))
    }
}

/// `blk.7.attn_q.weight` is `("7", "attn_q", "weight")`.
pub(crate) fn layer_parts(name: &str) -> Option<(&str, &str, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    let (module, parameter) = rest.split_once('.')?;
    Some((layer, module, parameter))
}

fn holds_whole_heads(stored: &Stored, head_dim: usize) -> bool {
    let TensorInfo { dtype, shape } = &stored.info;
    let rows = match shape[..] {
        [rows, columns] if columns > 0 => rows,
        // A bias has one value to a row, and values cannot move between blocks.
        [rows] if !dtype.is_quantized() => rows,
        _ => 0,
    };
    rows > 0 && rows.is_multiple_of(head_dim)
}

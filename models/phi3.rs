//! Phi-3 and Phi-4: Llama's blocks, stored with their projections joined. Partial rotation and LongRoPE
//! follow from the settings.

use portfire_formats::gguf::GgufWriter;
use portfire_formats::{self as formats, Format, GgufFormat};
use portfire_nn::{Attention, AttentionShape, Family, Linear, Mlp, Model, Result, Weights};
use serde_json::Map;

use crate::llama::{self, Config, FeedForward};

/// Phi-3 and Phi-4.
pub const PHI3: Family = Family::decoder(FORMAT, load);

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
            "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "tie_word_embeddings": false, "bos_token_id": 1, "eos_token_id": 32000
        }"#,
    ),
    ignored: &["layer_types", "use_sliding_window"],
    complete: rename_longrope,
    is_windowed: |_, _| Ok(true),
    gguf: Some(GgufFormat {
        write: write_missing_window,
        has_window: true,
        has_longrope: true,
        layer_modules: &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")],
        ..GgufFormat::named("phi3")
    }),
    ..Format::named("phi3")
};

/// The first releases called it YaRN.
fn rename_longrope(config: &mut formats::Config) -> formats::Result<()> {
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(mut rope) = config.get::<Map<_, _>>(key)? {
            rope.values_mut().filter(|value| *value == "yarn").for_each(|kind| *kind = "longrope".into());
            config.set(key, rope);
        }
    }
    Ok(())
}

/// llama.cpp's converter always writes the key, with 0 for no window.
fn write_missing_window(config: &formats::Config, file: &mut GgufWriter) -> formats::Result<()> {
    if config.window(0)?.is_none() {
        file.set("attention.sliding_window", 0u32);
    }
    Ok(())
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    llama::assemble(weights, attention, mlp)
}

fn attention(weights: &Weights, config: &Config, shape: AttentionShape) -> Result<Attention> {
    let (width, (queries, keys)) = (config.hidden_size, shape.widths());
    let joined =
        Linear::load(&weights.at("qkv_proj"), width, queries.saturating_add(keys.saturating_mul(2)))?;
    Attention::new(weights, joined, Linear::load(&weights.at("o_proj"), queries, width)?, shape)
}

fn mlp(weights: &Weights, config: &Config) -> Result<FeedForward> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let gate_and_up = Linear::load(&weights.at("gate_up_proj"), width, inner.saturating_mul(2))?;
    Mlp::gated(gate_and_up, config.activation(), Linear::load(&weights.at("down_proj"), inner, width)?)
        .map(FeedForward::Dense)
}

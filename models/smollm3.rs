//! SmolLM3: Llama, with no rotation in every fourth layer.

use std::num::NonZeroU16;

use portfire_formats::{self as formats, Format, GgufFormat};
use portfire_nn::{Attention, AttentionShape, Family, Result, Rotary, Weights};
use serde::Deserialize;

use crate::llama::{self, Config};

/// SmolLM3.
pub const SMOLLM3: Family =
    Family::decoder(FORMAT, |weights| llama::assemble(weights, attention, llama::mlp));

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
            "num_attention_heads": 16, "num_key_value_heads": 4, "no_rope_layer_interval": 4, "rope_theta": 2e6,
            "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768,
            "use_sliding_window": false, "tie_word_embeddings": true, "bos_token_id": 128000, "eos_token_id": 128001
        }"#,
    ),
    complete,
    is_windowed: |config, layer| Ok(config.parse::<Layers>()?.no_rope_layers.get(layer) == Some(&0)),
    rotates_whole_heads: true,
    gguf: Some(GgufFormat {
        // It is not written, since llama.cpp would not obey it.
        read: |keys, config| {
            config.set("no_rope_layers", keys.get::<Vec<u8>>("attention.rope_pattern")?);
            Ok(())
        },
        transforms: llama::GGUF.transforms,
        ..GgufFormat::named("smollm3")
    }),
    ..Format::named("smollm3")
};

#[derive(Deserialize)]
struct Layers {
    /// Despite its name, 1 for each layer that rotates.
    no_rope_layers: Vec<u8>,
}

fn attention(weights: &Weights, config: &Config, mut shape: AttentionShape) -> Result<Attention> {
    let Layers { no_rope_layers } = weights.config()?;
    if weights.layer().is_some_and(|layer| no_rope_layers[layer] == 0) {
        shape.rotary = Rotary::default();
    }
    llama::attention(weights, config, shape)
}

fn complete(config: &mut formats::Config) -> formats::Result<()> {
    let layers = config.required::<u16>("num_hidden_layers")?;
    match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() >= layers.into() => config.set("no_rope_layers", &flags[..layers.into()]),
        Some(_) => return Err(config.error("`no_rope_layers` must have an entry for each layer")),
        None => {
            let interval = config.required::<NonZeroU16>("no_rope_layer_interval")?;
            let rotates = |number| u8::from(number % interval != 0);
            config.set("no_rope_layers", Vec::from_iter((1..=layers).map(rotates)));
        }
    }
    config.remove("no_rope_layer_interval");
    Ok(())
}

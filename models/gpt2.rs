//! How GPT-2's checkpoints are read. `examples/custom_model.rs` has its model.

use portfire_formats::Format;
use portfire_nn::Family;

/// GPT-2, with no model until one is registered.
pub const GPT2: Family = Family { format: FORMAT, loader: None };

const FORMAT: Format = Format {
    defaults: Some(
        r#"{
            "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
            "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
            "tie_word_embeddings": true, "bos_token_id": 50256, "eos_token_id": 50256
        }"#,
    ),
    aliases: &[
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ],
    prefixes: &[("transformer.", "")],
    tables: &[".attn.bias", ".attn.masked_bias"],
    embeddings: "wte.weight",
    ..Format::named("gpt2")
};

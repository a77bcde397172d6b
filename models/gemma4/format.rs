//! Gemma 4's settings and names. Once they are complete, `head_dim` is that of the global layers, as in GGUF.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use portfire_formats::gguf::{GgufKeys, GgufWriter};
use portfire_formats::{Config, Format, GgufFormat, GgufKey, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gemma3::{GGUF_PATTERN, GLOBAL, LOCAL, LOGIT_CAP, USUAL_PERIOD};
use crate::llama::TEXT_PREFIXES;

pub const FORMAT: Format = Format {
    wrappers: &["gemma4"],
    defaults: Some(
        r#"{
            "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_k_eq_v": false,
            "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "max_position_embeddings": 131072,
            "sliding_window": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0,
            "use_double_wide_mlp": false, "enable_moe_block": false,
            "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1
        }"#,
    ),
    ignored: &["hidden_act", "use_sliding_window"],
    // Only an image's rows look ahead.
    fixed: &[("use_bidirectional_attention", r#""vision""#)],
    complete,
    prefixes: TEXT_PREFIXES,
    left_out: &["vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."],
    gguf: Some(GgufFormat {
        keys: &[GgufKey::Count("attention.key_length_swa", LOCAL_DIM)],
        read: read_gguf,
        write: write_gguf,
        has_window: true,
        has_rope_freqs: true,
        outer_modules: &[
            ("per_layer_token_embd", "model.embed_tokens_per_layer"),
            ("per_layer_model_proj", "model.per_layer_model_projection"),
            ("per_layer_proj_norm", "model.per_layer_projection_norm"),
        ],
        layer_modules: &[
            ("post_attention_norm", "post_attention_layernorm"),
            ("ffn_norm", "pre_feedforward_layernorm"),
            ("post_ffw_norm", "post_feedforward_layernorm"),
            ("layer_output_scale.weight", "layer_scalar"),
            ("inp_gate", "per_layer_input_gate"),
            ("proj", "per_layer_projection"),
            ("post_norm", "post_per_layer_input_norm"),
            ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
            ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
            ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
            ("ffn_gate_inp", "router.proj"),
            ("ffn_gate_inp.scale", "router.scale"),
            ("ffn_down_exps.scale", "router.per_expert_scale"),
            ("ffn_gate_exps", "experts.gate_proj"),
            ("ffn_up_exps", "experts.up_proj"),
            ("ffn_gate_up_exps", "experts.gate_up_proj"),
            ("ffn_down_exps", "experts.down_proj"),
        ],
        ..GgufFormat::named("gemma4")
    }),
    ..Format::named("gemma4_text")
};

const LOCAL_DIM: &str = "local_head_dim";
const GLOBAL_HEADS: &str = "global_key_value_heads";
/// GGUF's key and the config's, for counts that may be zero.
const COUNTS: [(&str, &str); 2] = [
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
];
const EXPERT_COUNTS: [(&str, &str); 3] = [
    ("expert_count", "num_experts"),
    ("expert_used_count", "top_k_experts"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];

/// What a layer has of its own.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<u32>,
    num_key_value_heads: Option<u32>,
}

fn complete(config: &mut Config) -> Result<()> {
    let layers: u16 = config.required("num_hidden_layers")?;
    let usual = (1..=layers.into())
        .map(|count: usize| if count.is_multiple_of(USUAL_PERIOD) { GLOBAL } else { LOCAL });
    let mut kinds: Vec<String> =
        config.get("layer_types")?.unwrap_or_else(|| usual.map(Into::into).collect());
    // `transformers` makes the last layer global, whatever the list says.
    kinds.last_mut().into_iter().for_each(|last| *last = GLOBAL.into());
    if config.get::<Value>("rope_parameters")?.is_none() {
        let global = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
        config.set("rope_parameters", json!({GLOBAL: global, LOCAL: {"rope_theta": 1e4}}));
    }
    if config.get::<Value>(LOCAL_DIM)?.is_none() {
        let (global, local) = (global_heads(config, &kinds)?, config.required("head_dim")?);
        config.set(LOCAL_DIM, local);
        config.set("head_dim", global.head_dim.unwrap_or(local));
        config
            .set(GLOBAL_HEADS, global.num_key_value_heads.unwrap_or(config.required("num_key_value_heads")?));
    }
    config.set("layer_types", kinds);
    Ok(())
}

fn global_heads(config: &Config, kinds: &[String]) -> Result<Heads> {
    let Some(layers) = config.get::<BTreeMap<String, Heads>>("per_layer_config")? else {
        let keys_are_values = config.get("attention_k_eq_v")? == Some(true);
        return Ok(Heads {
            head_dim: config.get("global_head_dim")?.or(Some(512)),
            num_key_value_heads: config.get("num_global_key_value_heads")?.filter(|_| keys_are_values),
        });
    };
    let layers: BTreeMap<_, _> =
        layers.into_iter().map(|(layer, heads)| (layer.parse().ok(), heads)).collect();
    let of = |layer: usize| layers.get(&Some(layer)).copied().unwrap_or_default();
    let global = of(kinds.len().saturating_sub(1));
    match (0..kinds.len())
        .find(|&layer| of(layer) != if kinds[layer] == GLOBAL { global } else { Heads::default() })
    {
        Some(layer) => {
            Err(config.error(format!("`per_layer_config` makes layer {layer} unlike others of its kind")))
        }
        None => Ok(global),
    }
}

/// A key's value in the first layer and in the last. A layer between them that differs has tensors of other shapes.
fn ends(keys: &GgufKeys, key: &str) -> Result<[u32; 2]> {
    match keys.get::<Vec<u32>>(key).ok().flatten().as_deref() {
        Some(&[first, .., last]) => Ok([first, last]),
        _ => Ok([keys.required::<NonZeroU32>(key)?.get(); 2]),
    }
}

fn read_gguf(keys: &GgufKeys, config: &mut Config) -> Result<()> {
    let flags: Vec<u8> = keys.required(GGUF_PATTERN)?;
    if flags.last() != Some(&0) {
        return Err(keys.error(GGUF_PATTERN, "must end with a global layer"));
    }
    config.set(
        "layer_types",
        Value::from_iter(flags.iter().map(|&flag| if flag == 0 { GLOBAL } else { LOCAL })),
    );
    let ([local, global], [narrow, wide]) =
        (ends(keys, "attention.head_count_kv")?, ends(keys, "feed_forward_length")?);
    config.set("num_key_value_heads", local);
    config.set(GLOBAL_HEADS, global);
    config.set("intermediate_size", narrow);
    config.set("use_double_wide_mlp", wide != narrow);
    config.set("attention_k_eq_v", Value::Null);
    config.set(LOGIT_CAP, keys.get::<f64>(LOGIT_CAP)?.filter(|&cap| cap != 0.0));
    for (key, own) in COUNTS {
        config.set(own, keys.get::<u32>(key)?.unwrap_or(0));
    }
    config.set("enable_moe_block", keys.is_on("expert_count"));
    for (key, own) in EXPERT_COUNTS.into_iter().filter(|_| keys.is_on("expert_count")) {
        config.set(own, keys.required::<u32>(key)?);
    }
    // `rope_freqs` stills the pairs that do not turn in a global head.
    let rope = |suffix: &str| {
        let (width, key) = (format!("attention.key_length{suffix}"), format!("rope.dimension_count{suffix}"));
        if keys.get::<u32>(&key)?.is_some_and(|turning| keys.get(&width).ok().flatten() != Some(turning)) {
            return Err(keys.error(&key, "must be a whole head"));
        }
        Ok(json!({"rope_theta": keys.required::<f64>(&format!("rope.freq_base{suffix}"))?}))
    };
    config.set("rope_parameters", json!({GLOBAL: rope("")?, LOCAL: rope("_swa")?}));
    Ok(())
}

fn write_gguf(config: &Config, file: &mut GgufWriter) -> Result<()> {
    let (count, is_on) = (|key| config.required::<u32>(key), |key| config.required::<bool>(key));
    let is_local: Vec<bool> = config.windows()?.iter().map(Option::is_some).collect();
    let (heads, inner) = ([count(GLOBAL_HEADS)?, count("num_key_value_heads")?], count("intermediate_size")?);
    file.set(
        "attention.head_count_kv",
        Vec::from_iter(is_local.iter().map(|&is_local| heads[usize::from(is_local)])),
    );
    if is_on("use_double_wide_mlp")? {
        let first_wide = is_local.len().saturating_sub(config.required("num_kv_shared_layers")?);
        let widths = (0..is_local.len()).map(|layer| inner << u32::from(layer >= first_wide));
        file.set("feed_forward_length", Vec::from_iter(widths));
    }
    file.set(GGUF_PATTERN, is_local);
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        file.set(key, count(LOCAL_DIM)?);
    }
    let theta = config.required::<Value>("rope_parameters")?[LOCAL]["rope_theta"].as_f64();
    file.set("rope.freq_base_swa", theta.unwrap_or_default() as f32);
    for (key, own) in COUNTS.iter().chain(if is_on("enable_moe_block")? { &EXPERT_COUNTS[..] } else { &[] }) {
        file.set(key, count(own)?);
    }
    if let Some(cap) = config.get::<f32>(LOGIT_CAP)? {
        file.set(LOGIT_CAP, cap);
    }
    Ok(())
}

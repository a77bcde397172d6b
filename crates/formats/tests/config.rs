use std::fs;

use portfire_formats::{Config, Result, Rotary};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_refused, assert_same_rotary};

fn read(text: &str) -> Result<Config> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config.json");
    fs::write(&path, text).unwrap();
    Config::read(&path)
}

fn llama(mut settings: Value) -> Config {
    settings["model_type"] = "llama".into();
    read(&settings.to_string()).unwrap()
}

#[derive(Debug, Deserialize, PartialEq)]
struct Shape {
    hidden_size: usize,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    eos_token_id: Vec<u32>,
}

#[test]
fn every_spelling_gives_what_transformers_gives() {
    #[derive(Deserialize)]
    struct Case {
        config: Value,
        /// For the first layers.
        rotary: Vec<Recorded>,
        windows: Vec<Option<usize>>,
    }
    #[derive(Deserialize)]
    struct Recorded {
        frequencies: Vec<f64>,
        factor: f32,
        long: Option<(usize, Vec<f64>)>,
    }
    let cases: Vec<Case> = serde_json::from_str(include_str!("expected/settings.json")).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let nested = json!({ "model_type": "wrapper", "text_config": case.config }).to_string();
        let from_notepad = format!("\u{feff}{:#}\n", case.config).replace('\n', "\r\n");
        for text in [case.config.to_string(), nested, from_notepad] {
            let config = read(&text).unwrap();
            assert_eq!(config.model_type(), case.config["model_type"]);
            println!("{}", case.config);
            for (layer, Recorded { frequencies, factor, long }) in case.rotary.iter().enumerate() {
                let mut theirs = Rotary::default();
                (theirs.frequencies, theirs.factor, theirs.long) =
                    (frequencies.clone(), *factor, long.clone());
                assert_same_rotary(&config.rotary(16, layer).unwrap(), &theirs);
            }
            for (layer, window) in case.windows.iter().enumerate() {
                assert_eq!(config.window(layer).unwrap(), *window, "layer {layer}");
            }
        }
    }
}

#[test]
fn defaults_are_those_of_transformers() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("expected/defaults.json")).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let config = read(&json!({ "model_type": case["given"] }).to_string()).unwrap();
        for (key, value) in case["settings"].as_object().unwrap() {
            assert_eq!(config.get::<Value>(key).unwrap().unwrap_or_default(), *value, "{key} of {case}");
        }
    }
}

#[test]
fn the_outer_stop_tokens_of_a_multimodal_model_count() {
    let text = json!({ "eos_token_id": 1, "hidden_size": 8 });
    let config = llama(json!({ "eos_token_id": [1, 106], "hidden_size": 4, "text_config": text }));
    assert_eq!(
        config.parse::<Shape>().unwrap(),
        Shape { hidden_size: 8, mlp_bias: false, eos_token_id: vec![1, 106] }
    );
}

#[test]
fn another_kind_of_model_under_a_familys_name_is_refused() {
    let cases = [
        ("bert", "position_embedding_type", json!("relative_key")),
        ("bert", "is_decoder", json!(true)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
    ];
    for (family, key, value) in cases {
        assert_refused(read(&json!({ "model_type": family, key: value }).to_string()), &["config.json", key]);
    }
}

#[test]
fn a_class_with_a_task_head_is_told_from_one_without() {
    let head = |class: &str| llama(json!({ "architectures": [class] })).task_head().map(String::from);
    for class in ["BertForSequenceClassification", "BertForTokenClassification", "Qwen2ForQuestionAnswering"]
    {
        assert_eq!(head(class).as_deref(), Some(class));
    }
    for class in ["BertModel", "BertForMaskedLM", "LlamaForCausalLM", "WhisperForConditionalGeneration"] {
        assert_eq!(head(class), None);
    }
}

#[test]
fn a_null_is_a_missing_key() {
    let text = json!({ "hidden_size": 8, "mlp_bias": null, "eos_token_id": null, "head_dim": null });
    let config = llama(json!({ "eos_token_id": [2], "text_config": text }));
    assert_eq!(
        config.parse::<Shape>().unwrap(),
        Shape { hidden_size: 8, mlp_bias: false, eos_token_id: vec![2] }
    );
    assert_eq!(config.get::<usize>("head_dim").unwrap(), None);
    let config = llama(json!({ "rope_scaling": { "type": null, "factor": null }, "rope_theta": 4 }));
    assert_eq!(config.rotary(4, 0).unwrap().frequencies, [1.0, 0.5]);
}

#[test]
fn mistral_has_eight_key_heads_unless_they_are_null() {
    let heads = |text| read(text).unwrap().get::<usize>("num_key_value_heads").unwrap();
    assert_eq!(heads(r#"{"model_type": "mistral"}"#), Some(8));
    let null = r#"{"model_type": "mistral", "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": null}"#;
    assert_eq!(heads(null), Some(2));
}

#[test]
fn a_malformed_setting_is_named() {
    let parse = |settings| llama(settings).parse::<Shape>();
    assert_refused(parse(json!({ "a": 1, "hidden_size": -8 })), &["config.json", "`hidden_size`", "-8"]);
    assert_refused(parse(json!({ "hidden_size": 8, "eos_token_id": [1, "x"] })), &["`eos_token_id`"]);
    assert_refused(parse(json!({ "mlp_bias": true })), &["config.json: missing field `hidden_size`"]);
    assert_refused(llama(json!({ "head_dim": "64" })).get::<usize>("head_dim"), &["`head_dim`", "string"]);
    assert_refused(read("{}"), &["config.json", "`model_type`"]);
    assert_refused(read(r#"{"model_type": "lla"#), &["config.json", "truncated"]);
    assert_refused(read(r#"{"model_type": "llama",}"#), &["config.json", "line 1"]);
    assert_refused(read(&"[".repeat(100_000)), &["config.json"]);
}

#[test]
fn rope_that_is_not_implemented_is_refused_by_name() {
    let cases: [(Value, &[&str]); _] = [
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), &["`dynamic`", "llama3, yarn"]),
        (json!({ "rope_parameters": { "rope_type": "axial" } }), &["rope_parameters", "`axial`"]),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 1 } } }), &["full_attention"]),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), &["partial_rotary_factor"]),
        (json!({ "partial_rotary_factor": 0.5 }), &["partial_rotary_factor"]),
        (json!({ "rotary_dim": 8 }), &["rotary_dim"]),
        (json!({ "rope_scaling": { "factor": 2 } }), &["rope_type"]),
        (json!({ "rope_scaling": { "type": "linear" } }), &["factor"]),
        (json!({ "rope_scaling": { "type": "linear", "factor": 0 } }), &["factor", "positive"]),
        (json!({ "rope_scaling": { "type": "llama3", "factor": 8 } }), &["low_freq_factor"]),
        (json!({ "rope_scaling": "linear" }), &["rope_scaling"]),
        (json!({ "rope_theta": -1 }), &["rope_theta"]),
    ];
    for (settings, words) in cases {
        assert_refused(llama(settings).rotary(16, 0), words);
    }
    for head_dim in [0, 15, 1 << 40] {
        assert_refused(llama(json!({})).rotary(head_dim, 0), &["head_dim"]);
    }
}

#[test]
fn a_familys_rope_that_makes_no_sense_is_refused_by_name() {
    let longrope = |short: Value| json!({ "type": "longrope", "short_factor": short, "long_factor": [1, 2] });
    let cases = [
        ("phi3", json!({ "rope_scaling": longrope(json!([1])) }), "`short_factor` must be 2 positive"),
        ("phi3", json!({ "rope_scaling": longrope(json!([1, 0])) }), "`short_factor` must be 2 positive"),
        ("phi3", json!({ "partial_rotary_factor": 0.1 }), "0 of 4 elements"),
        ("phi3", json!({ "partial_rotary_factor": 2 }), "8 of 4 elements"),
        ("qwen2", json!({ "rope_theta": 1, "rope_scaling": { "type": "yarn" } }), "`rope_theta` of 1"),
        ("gemma3_text", json!({ "rope_parameters": { "rope_theta": 5 } }), "under `full_attention`"),
        ("gemma3_text", json!({ "sliding_window_pattern": 0 }), "sliding_window_pattern"),
    ];
    for (family, mut settings, words) in cases {
        settings["model_type"] = family.into();
        assert_refused(read(&settings.to_string()).unwrap().rotary(4, 0), &[words]);
    }
}

#[test]
fn a_window_that_makes_no_sense_is_refused_by_name() {
    let cases = [
        (json!({ "layer_types": ["chunked_attention"] }), "chunked_attention"),
        (json!({ "layer_types": ["sliding_attention"] }), "sliding_window"),
        (json!({ "layer_types": [] }), "layer 0"),
        (json!({ "sliding_window": 0 }), "sliding_window"),
        (json!({ "sliding_window": -1 }), "sliding_window"),
    ];
    for (settings, word) in cases {
        assert_refused(llama(settings).window(0), &[word]);
    }
}

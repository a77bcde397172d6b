//! Each family's `config.json`, against what `transformers` makes of it.

use portfire_formats::Rotary;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{assert_refused, assert_same_rotary, read};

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
fn mistral_has_eight_key_heads_unless_they_are_null() {
    let heads = |text| read(text).unwrap().get::<usize>("num_key_value_heads").unwrap();
    assert_eq!(heads(r#"{"model_type": "mistral"}"#), Some(8));
    let null = r#"{"model_type": "mistral", "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": null}"#;
    assert_eq!(heads(null), Some(2));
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
fn a_family_that_has_no_window_ignores_one() {
    for family in ["llama", "granitemoe"] {
        let config = read(&json!({ "model_type": family, "sliding_window": 8 }).to_string()).unwrap();
        assert_eq!(config.window(0).unwrap(), None, "{family}");
    }
}

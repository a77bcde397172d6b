use portfire_formats::Config;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{assert_refused, export, folder, open, read};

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
fn the_outer_stop_tokens_of_a_multimodal_model_count() {
    let text = json!({ "eos_token_id": 1, "hidden_size": 8 });
    let config = llama(json!({ "eos_token_id": [1, 106], "hidden_size": 4, "text_config": text }));
    assert_eq!(
        config.parse::<Shape>().unwrap(),
        Shape { hidden_size: 8, mlp_bias: false, eos_token_id: vec![1, 106] }
    );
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
        (
            json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }),
            &["`dynamic`", "llama3, proportional, yarn"],
        ),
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

#[test]
fn a_window_is_only_in_the_layers_that_are_said_to_have_it() {
    let windows = |mut settings: Value| {
        (settings["sliding_window"], settings["num_hidden_layers"]) = (8.into(), 3.into());
        llama(settings).windows()
    };
    let kinds = ["full_attention", "sliding_attention", "full_attention"];
    assert_eq!(windows(json!({ "layer_types": kinds })).unwrap(), [None, Some(8), None]);
    assert_eq!(windows(json!({ "sliding_window_pattern": 2 })).unwrap(), [Some(8), None, Some(8)]);
    assert_eq!(windows(json!({ "max_window_layers": 2 })).unwrap(), [None, None, Some(8)]);
    assert_eq!(windows(json!({ "use_sliding_window": false })).unwrap(), [None; 3]);
    assert_refused(windows(json!({})), &["layer_types", "is_windowed"]);
}

#[test]
fn a_wrapper_that_is_known_comes_before_its_text_model() {
    let wrapped = |outer: &str| {
        let text = json!({ "model_type": "windowed", "hidden_size": 8 });
        read(&json!({ "model_type": outer, "text_config": text }).to_string()).unwrap()
    };
    for (outer, family) in [("wrapper", "wrapper"), ("novel", "windowed")] {
        let config = wrapped(outer);
        assert_eq!((config.model_type(), config.window(0).unwrap()), (family, Some(4)));
        assert_eq!(config.required::<Shape>("text_config").unwrap().hidden_size, 8);
    }
}

#[test]
fn a_null_outlasts_a_default_in_a_file_of_our_own_architecture() {
    let text = json!({ "model_type": "windowed", "sliding_window": null });
    for settings in [json!({ "model_type": "wrapper", "text_config": text }), text] {
        let model = folder(settings, &[("w", Dtype::F32, 1.0)]);
        let written = export(&open(&model).unwrap(), &model.path().join("m.gguf")).unwrap();
        assert_eq!(written.config().window(0).unwrap(), None);
    }
}

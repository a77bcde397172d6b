use std::fs;

use portfire_formats::{Pooling, PoolingMode, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{assert_refused, data, folder, open};

const POOLING: &str = "1_Pooling/config.json";
const PROMPTS: &str = "config_sentence_transformers.json";

fn modules(classes: &[&str]) -> Value {
    let module = |(place, class): (usize, &&str)| {
        let path = if place == 0 { String::new() } else { format!("{place}_{class}") };
        json!({ "type": format!("sentence_transformers.models.{class}"), "path": path })
    };
    classes.iter().enumerate().map(module).collect()
}

/// An encoder that takes the mean, with these files in place of its own. A null takes a file away.
fn load(files: &[(&str, Value)]) -> Result<Pooling> {
    let model =
        folder(json!({ "model_type": "encoder", "max_position_embeddings": 512 }), &[("w", Dtype::F32, 1.0)]);
    fs::create_dir(model.path().join("1_Pooling")).unwrap();
    let own = [("modules.json", modules(&["Transformer", "Pooling"])), (POOLING, json!({}))];
    for (name, content) in own.iter().chain(files) {
        let path = model.path().join(name);
        if content.is_null() { fs::remove_file(path) } else { fs::write(path, content.to_string()) }.unwrap();
    }
    Pooling::load(&open(&model).unwrap())
}

#[test]
fn a_checkpoints_own_files_say_how_to_pool() {
    let read = |name| Pooling::load(&open(data(name)).unwrap()).unwrap();
    let minilm = Pooling {
        mode: PoolingMode::Mean,
        normalize: true,
        max_seq_length: 256,
        do_lower_case: false,
        prompt: None,
    };
    assert_eq!(read("minilm"), minilm);
    assert_eq!(
        read("tiny-bert"),
        Pooling { mode: PoolingMode::Cls, normalize: false, max_seq_length: 96, ..minilm }
    );
}

#[test]
fn a_mode_is_read_under_each_spelling() {
    let flags = json!({ "pooling_mode_mean_tokens": false, "pooling_mode_max_tokens": true });
    for settings in [flags, json!({ "pooling_mode": "max" }), json!({ "pooling_mode": ["max"] })] {
        assert_eq!(load(&[(POOLING, settings)]).unwrap().mode, PoolingMode::Max);
    }
}

#[test]
fn a_plain_encoder_gets_the_mean_and_its_tokenizers_limit() {
    let plain = |limit: f64| {
        load(&[
            ("modules.json", Value::Null),
            ("tokenizer_config.json", json!({ "model_max_length": limit })),
        ])
        .map(|pooling| (pooling.mode, pooling.normalize, pooling.max_seq_length))
    };
    assert_eq!(plain(100.0).unwrap(), (PoolingMode::Mean, false, 100));
    assert_eq!(plain(1e30).unwrap(), (PoolingMode::Mean, false, 512));
}

#[test]
fn only_the_default_prompt_is_used() {
    let prompt = |name: Value| {
        let settings = json!({ "prompts": { "query": "query: ", "none": "" }, "default_prompt_name": name });
        load(&[(PROMPTS, settings)]).map(|pooling| pooling.prompt)
    };
    assert_eq!(prompt(json!("query")).unwrap().as_deref(), Some("query: "));
    assert_eq!(prompt(json!("none")).unwrap(), None);
    assert_eq!(prompt(Value::Null).unwrap(), None);
    assert_refused(prompt(json!("passage")), &[PROMPTS, "`passage`"]);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let outside = modules(&["Transformer", "Pooling"]).to_string().replace("1_Pooling", "..");
    let cases = [
        ("modules.json", modules(&["Transformer", "Pooling", "Dense"]), "Dense"),
        ("modules.json", serde_json::from_str(&outside).unwrap(), "within"),
        (POOLING, json!({ "pooling_mode_weightedmean_tokens": true }), "weightedmean"),
        (POOLING, json!({ "pooling_mode": ["cls", "mean"] }), "cls and mean"),
        (POOLING, Value::Null, "missing"),
        (PROMPTS, json!({ "truncate_dim": 64 }), "truncate_dim"),
    ];
    for (file, content, cause) in cases {
        assert_refused(load(&[(file, content)]), &[file, cause]);
    }
    let prompt = json!({ "prompts": { "query": "query: " }, "default_prompt_name": "query" });
    assert_refused(
        load(&[(PROMPTS, prompt), (POOLING, json!({ "include_prompt": false }))]),
        &["include_prompt"],
    );
    assert_refused(
        load(&[("sentence_bert_config.json", json!({ "max_seq_length": 0 }))]),
        &["max_seq_length"],
    );
    assert_refused(Pooling::load(&open(data("tiny-llama3.gguf")).unwrap()), &["GGUF", "safetensors"]);
}

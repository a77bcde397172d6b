//! A model rotates alike from safetensors, from the converter's GGUF file and from ours.

use std::fs;
use std::path::Path;
use std::process::Command;

use portfire_formats::export::Export;
use portfire_formats::gguf::Fields;
use portfire_formats::{Checkpoint, Result, Role, Rotary};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::gguf_writer::{self, Gguf, float, integer, string};
use crate::safetensors::folder;
use crate::support::{assert_close, assert_refused, assert_same_rotary, copy, data, open, open_gguf};

const HEAD_DIM: usize = 16;

fn rotary(checkpoint: &Checkpoint) -> Rotary {
    checkpoint.config().rotary(HEAD_DIM, 0).unwrap()
}

fn from_config(yarn: Value) -> Checkpoint {
    let mut config = json!({
        "model_type": "qwen2", "head_dim": HEAD_DIM, "num_hidden_layers": 1,
        "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256 },
    });
    config["rope_scaling"].as_object_mut().unwrap().extend(yarn.as_object().unwrap().clone());
    open(folder(config, &[("model.embed_tokens.weight", Dtype::F32, 1.0)])).unwrap()
}

fn from_gguf(kind: &str, key: &str, value: gguf_writer::Value) -> Rotary {
    let file = Gguf::of("qwen2")
        .key("qwen2.rope.scaling.type", string(kind))
        .key("qwen2.rope.scaling.factor", float(4.0))
        .key("qwen2.rope.scaling.original_context_length", integer(256))
        .key(&format!("qwen2.rope.scaling.{key}"), value);
    rotary(&open_gguf(&file.bytes()).unwrap())
}

fn export(checkpoint: &Checkpoint, path: &Path) -> Result<Checkpoint> {
    let roles = checkpoint.names().map(|name| (name.into(), Role::Values)).collect();
    let mut text = Fields::default();
    text.set("tokenizer.ggml.model", "none");
    Export { checkpoint, roles: &roles, mix: "f16".parse().unwrap(), text }.write(path, |_, _| ())?;
    open(path)
}

/// The keys on the right are those that llama.cpp's converter writes for the settings on the left.
#[test]
fn each_key_of_the_converter_means_what_its_source_did() {
    let cases = [
        (json!({ "attn_factor": 0.878 }), "yarn_attn_factor", float(0.878)),
        (json!({ "extrapolation_factor": 0.5 }), "yarn_ext_factor", float(0.5)),
        (json!({ "beta_fast": 4 }), "yarn_beta_fast", float(4.0)),
        (json!({ "beta_slow": 8 }), "yarn_beta_slow", float(8.0)),
        (json!({ "truncate": false }), "yarn_truncate", (7, vec![0])),
    ];
    for (source, key, value) in cases {
        let converted = from_gguf("yarn", key, value);
        assert_same_rotary(&converted, &rotary(&from_config(source)));
        // 1 + ln(4) / 10, in both `transformers` and llama.cpp.
        assert_close(&[converted.factor.into()], &[1.138_629_4]);
    }
}

#[test]
fn attn_factor_multiplies_under_every_kind_of_scaling() {
    for (kind, factor) in [("none", 0.5), ("linear", 0.5), ("yarn", 0.569_314_7)] {
        assert_close(&[from_gguf(kind, "attn_factor", float(0.5)).factor.into()], &[factor]);
    }
}

#[test]
fn what_a_file_leaves_out_is_as_in_llama_cpp() {
    let length = |length| from_gguf("yarn", "original_context_length", integer(length));
    // The whole context is 64.
    assert_same_rotary(&length(0), &length(64));
    let mixtral =
        Gguf::llama().key("llama.expert_count", integer(2)).key("llama.expert_used_count", integer(1));
    assert_close(
        &open_gguf(&mixtral.bytes()).unwrap().config().rotary(4, 0).unwrap().frequencies,
        &[1.0, 0.01],
    );
}

#[test]
fn yarn_is_written_where_llama_cpp_would_obey_it() {
    let folder = tempfile::tempdir().unwrap();
    let stated = [
        (json!({}), None),
        (json!({ "attn_factor": 0.878 }), None),
        (json!({ "attention_factor": 1.0 }), Some(0.878_248_9)),
        (json!({ "mscale": 1.0, "mscale_all_dim": 1.0 }), Some(0.878_248_9)),
    ];
    for (number, (yarn, gain)) in stated.into_iter().enumerate() {
        let source = from_config(yarn);
        let written = export(&source, &folder.path().join(format!("{number}.gguf"))).unwrap();
        assert_same_rotary(&rotary(&written), &rotary(&source));
        assert_close(
            written.metadata().unwrap().float("qwen2.rope.scaling.attn_factor").as_slice(),
            gain.as_slice(),
        );
    }
    for yarn in [json!({ "beta_fast": 4 }), json!({ "truncate": false })] {
        assert_refused(export(&from_config(yarn), &folder.path().join("m.gguf")), &["rotary scaling"]);
    }
}

#[test]
fn llama_cpp_runs_a_llama_with_longrope() {
    let model = copy("tiny-llama3");
    let (settings, file) = (model.path().join("config.json"), model.path().join("m.gguf"));
    let pairs = open(&model).unwrap().config().get::<usize>("head_dim").unwrap().unwrap() / 2;
    let mut config: Value = serde_json::from_slice(&fs::read(&settings).unwrap()).unwrap();
    config["rope_scaling"] = json!({
        "rope_type": "longrope", "original_max_position_embeddings": 32,
        "short_factor": vec![1.5; pairs], "long_factor": vec![4.0; pairs],
    });
    fs::write(settings, config.to_string()).unwrap();
    export(&open(&model).unwrap(), &file).unwrap();
    let mut bench = Command::new(data("../llama/bin/llama-bench"));
    let output = bench.args(["-p", "0", "-n", "1", "-r", "1", "-t", "1", "-m"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

//! A model rotates alike from safetensors, from the converter's GGUF file and from ours.

use portfire_formats::{Checkpoint, Rotary};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::gguf_writer::{self, Gguf, float, integer, string};
use crate::support::{assert_close, assert_refused, assert_same_rotary, export, folder, open, open_gguf};

const HEAD_DIM: usize = 16;

fn rotary(checkpoint: &Checkpoint) -> Rotary {
    checkpoint.config().rotary(HEAD_DIM, 0).unwrap()
}

fn from_config(yarn: Value) -> Checkpoint {
    let mut config = json!({
        "model_type": "plain", "head_dim": HEAD_DIM, "num_hidden_layers": 1,
        "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256 },
    });
    config["rope_scaling"].as_object_mut().unwrap().extend(yarn.as_object().unwrap().clone());
    open(folder(config, &[("model.embed_tokens.weight", Dtype::F32, 1.0)])).unwrap()
}

fn from_gguf(kind: &str, key: &str, value: gguf_writer::Value) -> Rotary {
    let file = Gguf::of("plain")
        .key("plain.rope.scaling.type", string(kind))
        .key("plain.rope.scaling.factor", float(4.0))
        .key("plain.rope.scaling.original_context_length", integer(256))
        .key(&format!("plain.rope.scaling.{key}"), value);
    rotary(&open_gguf(&file.bytes()).unwrap())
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
            written.metadata().unwrap().float("plain.rope.scaling.attn_factor").as_slice(),
            gain.as_slice(),
        );
    }
    for yarn in [json!({ "beta_fast": 4 }), json!({ "truncate": false })] {
        assert_refused(export(&from_config(yarn), &folder.path().join("m.gguf")), &["rotary scaling"]);
    }
}

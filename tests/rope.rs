//! Rotary settings against llama.cpp itself. The crate `formats` tests each key.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{On, data, llama_perplexity, on_cpu, repository, run, with_setting};

const F32: u32 = 6;
const STRING: u32 = 8;

#[track_caller]
fn assert_as_in_llama_cpp(model: impl AsRef<Path>, file: &Path) {
    let text = repository().join("tests/reference/long_prompt.txt");
    let ours = run(on_cpu("perplexity --json --context 64", model).arg(text), "").json()["perplexity"].take();
    let theirs = llama_perplexity(file);
    assert!((ours.as_f64().unwrap() / theirs - 1.0).abs() < 0.01, "{ours} against {theirs}");
}

/// SmolLM2's GGUF file, with more keys under `rope.scaling`.
fn with_scaling(kind: &str, numbers: &[(&str, f32)]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |key: &str, kind: u32, value: &[u8]| {
        [&text(&format!("llama.rope.scaling.{key}"))[..], &kind.to_le_bytes(), value].concat()
    };
    let mut keys = vec![entry("type", STRING, &text(kind))];
    keys.extend(numbers.iter().map(|(key, number)| entry(key, F32, &number.to_le_bytes())));
    // The tensors must move by whole steps of their alignment.
    let padding = |len| entry("padding", STRING, &text(&" ".repeat(len)));
    keys.push(padding(32 - (keys.concat().len() + padding(0).len()) % 32));

    let file = fs::read(data("smollm2-f16.gguf")).unwrap();
    let count = u64::from_le_bytes(file[16..24].try_into().unwrap()) + keys.len() as u64;
    [&file[..16], &count.to_le_bytes(), &keys.concat(), &file[24..]].concat()
}

#[test]
fn attention_factors_count_as_they_do_in_llama_cpp() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("model.gguf");
    let cases = [
        ("yarn", [("factor", 4.0), ("yarn_attn_factor", 0.7), ("yarn_ext_factor", 0.5)].as_slice()),
        ("linear", &[("factor", 1.25), ("attn_factor", 0.85)]),
    ];
    for (kind, numbers) in cases {
        fs::write(&file, with_scaling(kind, numbers)).unwrap();
        assert_as_in_llama_cpp(&file, &file);
    }
}

#[test]
fn llama_cpp_obeys_the_attention_factor_that_we_write() {
    let yarn = json!({
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "attention_factor": 0.85,
    });
    let source = with_setting("smollm2", "config.json", "rope_scaling", yarn);
    let file = source.path().join("model.gguf");
    run(On::Cpu.portfire("quantize --quant f16").args(["-m", &data(&source), "-o", &data(&file)]), "").ok();
    assert_as_in_llama_cpp(&source, &file);
}

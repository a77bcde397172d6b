//! Rotary settings that `quantize` must restate for llama.cpp. The crate `formats` tests each key.

use serde_json::json;

use crate::support::{On, data, llama_perplexity, on_cpu, repository, run, with_setting};

#[test]
fn llama_cpp_obeys_the_attention_factor_that_we_write() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "attention_factor": 0.85});
    let source = with_setting("smollm2", "config.json", "rope_scaling", yarn);
    let file = source.path().join("model.gguf");
    run(On::Cpu.portfire("quantize --quant f16").args(["-m", &data(&source), "-o", &data(&file)]), "").ok();
    let text = repository().join("tests/reference/long_prompt.txt");
    let ours =
        run(on_cpu("perplexity --json --context 64", &source).arg(text), "").json()["perplexity"].take();
    let theirs = llama_perplexity(file);
    assert!((ours.as_f64().unwrap() / theirs - 1.0).abs() < 0.01, "{ours} against {theirs}");
}

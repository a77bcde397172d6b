//! `generate`, `perplexity` and the examples, with a real model.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{On, data, example, expected, llama_perplexity, on_cpu, repository, run, with_setting};

const QUESTION: &str = "What is the capital of France?";
const ANSWER: &str = "The capital of France is Paris.";

fn ask(flags: &str, model: impl AsRef<Path>, question: &str) -> Value {
    run(on_cpu(&format!("generate --json {flags}"), model).args(["--chat", question]), "").json()
}

#[test]
fn json_has_the_fixed_fields() {
    let case = expected("smollm2").cases.remove(0);
    let reply = ask("--temperature 0 --logprobs 2", "smollm2", case.chat.as_ref().unwrap());
    let without_stop_token = &case.tokens[..case.tokens.len() - 1];
    assert_eq!(
        (&reply["prompt_tokens"], &reply["tokens"]),
        (&json!(case.prompt_tokens), &json!(without_stop_token))
    );
    assert_eq!(
        ["finish_reason", "device", "kernels"].map(|key| reply[key].as_str().unwrap()),
        ["stop", "cpu", "fused"]
    );
    let logprobs = reply["logprobs"].as_array().unwrap();
    assert_eq!((logprobs.len(), logprobs[0].as_array().unwrap().len()), (without_stop_token.len(), 2));
    assert_eq!(logprobs[0][1]["token"], case.logprobs[0][1].0);
    assert!(
        ["prefill_tokens_per_second", "decode_tokens_per_second"]
            .iter()
            .all(|key| reply[key].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn standard_output_holds_only_the_reply() {
    let ran = run(
        &mut on_cpu("generate --temperature 0 --chat -", "smollm2-q4_0.gguf"),
        format!("\u{feff}{QUESTION}"),
    );
    assert_eq!(ran.ok(), format!("{ANSWER}\n"));
    ran.says(&["using cpu", "prefill: ", " tok/s, decode: "]);
}

#[test]
fn token_ids_need_no_tokenizer() {
    let case = expected("tiny-llama3").cases.remove(1);
    let ids = case.prompt_tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let flags = format!(
        "generate --json --temperature 0 --ignore-eos --max-tokens {} --token-ids {ids}",
        case.tokens.len()
    );
    let reply = run(&mut on_cpu(&flags, "tiny-llama3"), "").json();
    assert_eq!(
        (&reply["text"], &reply["tokens"], &reply["finish_reason"]),
        (&Value::Null, &json!(case.tokens), &json!("length"))
    );
}

#[test]
fn a_reply_ends_where_it_is_told_to() {
    let stopped = run(
        on_cpu("generate --json --temperature 0", "smollm2").args(["--chat", QUESTION, "--stop", "nce is"]),
        "",
    )
    .json();
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&json!("The capital of Fra"), &json!("stop")));
    for (flags, length) in
        [("--max-tokens 0", 0), ("--max-tokens 3", 3), ("--max-tokens 20 --ignore-eos", 20)]
    {
        let reply = ask(&format!("--temperature 0 {flags}"), "smollm2", QUESTION);
        assert_eq!(
            (reply["tokens"].as_array().unwrap().len(), &reply["finish_reason"]),
            (length, &json!("length"))
        );
    }
    let full =
        run(&mut on_cpu("generate --json --ignore-eos --context 10 --token-ids 1,2,3", "tiny-llama3"), "");
    assert_eq!(full.json()["tokens"].as_array().unwrap().len(), 7);
    full.says(&["context of 10 tokens is full"]);
}

#[test]
fn a_seed_repeats_a_reply() {
    let story = |seed| {
        ask(&format!("--max-tokens 16 --temperature 1.2 --seed {seed}"), "smollm2", "Tell a story.")["tokens"]
            .take()
    };
    assert_eq!(story(1), story(1));
    assert_ne!(story(1), story(2));
}

#[test]
fn sampling_defaults_come_from_the_model_unless_set() {
    let narrow = with_setting("smollm2", "generation_config.json", "top_k", json!(1));
    let story = |flags| {
        ask(&format!("--max-tokens 12 --seed 1 {flags}"), narrow.path(), "Tell a story.")["tokens"].take()
    };
    assert_eq!(story("--temperature 5"), story("--temperature 0"));
    assert_ne!(story("--temperature 5 --top-k 0"), story("--temperature 0"));
}

#[test]
fn a_template_can_be_named_for_a_model_that_has_none() {
    let bare = with_setting("smollm2", "tokenizer_config.json", "chat_template", Value::Null);
    run(&mut on_cpu("generate --chat Hello", bare.path()), "").fails(&[
        "no chat template",
        "generate --prompt",
        "--chat-template",
    ]);
    run(&mut on_cpu("chat", bare.path()), "").fails(&["no chat template"]);
    let reply = ask("--temperature 0 --chat-template chatml --system Answer.", bare.path(), QUESTION);
    assert!(reply["text"].as_str().unwrap().contains("Paris"), "{reply}");
}

#[test]
fn perplexity_is_within_a_percent_of_llama_cpps() {
    let text = repository().join("tests/reference/long_prompt.txt");
    for model in ["smollm2-q8_0.gguf", "smollm2-q4_0.gguf"] {
        let ours = run(on_cpu("perplexity --json --context 64", model).arg(&text), "").json()["perplexity"]
            .as_f64()
            .unwrap();
        let theirs = llama_perplexity(model);
        assert!((ours / theirs - 1.0).abs() < 0.01, "{model}: {ours} against {theirs}");
    }
    run(on_cpu("perplexity --context 4000", "smollm2").arg(&text), "")
        .fails(&["tokens, and a window takes 4000"]);
}

fn example_on_smollm2(name: &str) -> Command {
    let mut command = On::Cpu.command(example(name));
    command.arg(data("smollm2"));
    command
}

#[test]
fn the_generate_example() {
    let out = run(example_on_smollm2("generate").arg("The capital of France is"), "").ok();
    assert!(out.starts_with("The capital of France is Paris"), "{out}");
}

#[test]
fn the_chat_example() {
    assert_eq!(run(&mut example_on_smollm2("chat"), QUESTION).ok(), format!("{ANSWER}\n"));
}

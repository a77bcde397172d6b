use std::cell::RefCell;

use portfire_text::{Defaults, Result, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::{CONTROL, Model, NORMAL, USER_DEFINED, assert_error};

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        WARNINGS.with_borrow_mut(|warnings| warnings.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

fn load(model: &Model) -> Result<Defaults> {
    let checkpoint = model.open();
    Defaults::load(&checkpoint, Tokenizer::load(&checkpoint)?.as_ref())
}

fn generation(settings: Value) -> Result<Defaults> {
    load(&Model::folder().with("generation_config.json", settings))
}

#[test]
fn stop_tokens_are_the_union_of_every_source() {
    let folder = Model::llama_folder()
        .with("config.json", json!({"model_type": "llama", "eos_token_id": 9}))
        .with("generation_config.json", json!({"eos_token_id": [7, 9, 5, -1]}));
    assert_eq!(load(&folder).unwrap().stop_tokens, [2, 5, 7, 9]);

    // 1 is this vocabulary's EOS, and 2 its <|im_end|>.
    let gguf = Model::byte_level(json!({"tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.eom_token_id": 6}));
    assert_eq!(load(&gguf).unwrap().stop_tokens, [1, 2, 6, 8]);
    assert_eq!(load(&Model::sentencepiece(json!({}))).unwrap().stop_tokens, [2]);
    assert_eq!(
        load(&Model::real("smollm2")).unwrap(),
        Defaults { stop_tokens: vec![2], ..Defaults::default() }
    );
}

#[test]
fn gemma_and_phi_stop_at_the_end_of_a_turn_whatever_its_type() {
    let added =
        [("<eos>", CONTROL), ("<end_of_turn>", NORMAL), ("<|user|>", CONTROL), ("<|end|>", USER_DEFINED)];
    assert_eq!(load(&Model::sentencepiece_with(&added, json!({}))).unwrap().stop_tokens, [2, 560, 561, 563]);
}

#[test]
fn a_model_may_state_nothing() {
    assert_eq!(load(&Model::folder()).unwrap(), Defaults::default());
    assert_eq!(generation(json!({"eos_token_id": null, "top_k": null})).unwrap(), Defaults::default());
}

#[test]
fn a_gguf_file_that_cuts_off_no_tokens_gets_the_cuts_of_llama_cpp() {
    let cuts = |keys| {
        let Defaults { top_k, top_p, min_p, .. } = load(&Model::gguf(&[keys])).unwrap();
        (top_k, top_p, min_p)
    };
    for keys in [json!({}), json!({"general.sampling.temp": 0.6})] {
        assert_eq!(cuts(keys), (Some(40), Some(0.95), Some(0.05)));
    }
    assert_eq!(cuts(json!({"general.sampling.top_k": 0})), (Some(0), None, None));
}

#[test]
fn sampling_settings_are_the_models_own() {
    let wanted = Defaults {
        stop_tokens: Vec::new(),
        temperature: Some(0.6),
        top_k: Some(20),
        top_p: Some(0.95),
        min_p: Some(0.05),
    };
    let settings = json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05});
    assert_eq!(generation(settings).unwrap(), wanted);
    let gguf = Model::gguf(&[json!({
        "general.sampling.temp": 0.6, "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.95, "general.sampling.min_p": 0.05,
    })]);
    assert_eq!(load(&gguf).unwrap(), wanted);
    assert_eq!(generation(json!({"do_sample": false, "temperature": 0.6})).unwrap().temperature, Some(0.0));
    assert_eq!(generation(json!({"top_k": -1})).unwrap().top_k, Some(0));
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    assert_error(generation(json!({"top_p": 1.5})), &["generation_config.json", "top_p", "1.5"]);
    assert_error(generation(json!({"temperature": "hot"})), &["temperature", "hot"]);
    assert_error(generation(json!({"eos_token_id": "</s>"})), &["eos_token_id", "</s>"]);
    assert_error(
        load(&Model::folder().with("generation_config.json", "{\"top")),
        &["generation_config", "truncated"],
    );
}

#[test]
fn a_setting_that_is_not_applied_is_named_in_a_warning() {
    log::set_logger(&Recorder).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    generation(json!({"repetition_penalty": 1.0, "num_beams": 1, "suppress_tokens": [], "max_length": 9}))
        .unwrap();
    assert_eq!(WARNINGS.take(), [""; 0]);
    generation(json!({"repetition_penalty": 1.1})).unwrap();
    load(&Model::gguf(&[json!({"general.sampling.penalty_repeat": 1.05})])).unwrap();
    let warnings = WARNINGS.take();
    assert!(warnings[0].contains("repetition_penalty to 1.1,"), "{warnings:?}");
    assert!(warnings[1].contains("penalty_repeat to 1.05,"), "{warnings:?}");
}

//! Models that hold nothing but a tokenizer, and the recorded answers.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::{env, fs};

use portfire_formats::{Checkpoint, Format, GgufFormat};
use portfire_text::{ChatTemplate, Result, Tokenizer};
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

/// GGUF's types of token.
pub const NORMAL: u32 = 1;
pub const CONTROL: u32 = 3;
pub const USER_DEFINED: u32 = 4;

pub fn test_data() -> PathBuf {
    env::var_os("PORTFIRE_TEST_DATA").expect("set PORTFIRE_TEST_DATA to what scripts/test-data prints").into()
}

pub fn data(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)).unwrap()
}

pub fn data_json(name: &str) -> Value {
    serde_json::from_str(&data(name)).unwrap()
}

pub fn expected<T: DeserializeOwned>(pointer: &str) -> T {
    T::deserialize(data_json("expected.json").pointer(pointer).unwrap()).unwrap()
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub struct Model {
    pub path: PathBuf,
    _folder: Option<TempDir>,
}

impl Model {
    pub fn real(name: &str) -> Self {
        Self { path: test_data().join(name), _folder: None }
    }

    /// A folder with no weights to speak of.
    pub fn folder() -> Self {
        let folder = TempDir::new().unwrap();
        let header = r#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
        let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
        fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        Self { path: folder.path().into(), _folder: Some(folder) }
            .with("config.json", r#"{"model_type":"llama"}"#)
    }

    /// A folder with the SentencePiece model as `tokenizer.json`, which adds BOS.
    pub fn llama_folder() -> Self {
        let config = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "unk_token": "<unk>", "pad_token": null});
        Self::folder().with("tokenizer.json", data("tokenizer.json")).with("tokenizer_config.json", config)
    }

    pub fn with(self, name: &str, content: impl ToString) -> Self {
        fs::write(self.path.join(name), content.to_string()).unwrap();
        self
    }

    pub fn sentencepiece(changes: Value) -> Self {
        Self::sentencepiece_with(&[], changes)
    }

    /// `added` are further tokens, from 560 on, each with its type.
    pub fn sentencepiece_with(added: &[(&str, u32)], changes: Value) -> Self {
        let mut vocabulary = data_json("sentencepiece.json");
        for (token, kind) in added {
            for (list, entry) in
                [("tokens", json!(token)), ("scores", json!(-1000.0)), ("types", json!(kind))]
            {
                vocabulary[list].as_array_mut().unwrap().push(entry);
            }
        }
        let keys = json!({
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": vocabulary["tokens"],
            "tokenizer.ggml.scores": vocabulary["scores"],
            "tokenizer.ggml.token_type": vocabulary["types"],
        });
        Self::gguf(&[keys, changes])
    }

    pub fn byte_level(changes: Value) -> Self {
        let vocabulary = data_json("byte_level.json");
        let keys = json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": vocabulary["tokens"],
            "tokenizer.ggml.merges": vocabulary["merges"],
            "tokenizer.ggml.token_type": vocabulary["types"],
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.ggml.eos_token_id": 1,
        });
        Self::gguf(&[keys, changes])
    }

    /// A GGUF file with the keys of each layer in turn; a null takes a key away.
    pub fn gguf(layers: &[Value]) -> Self {
        let settings = json!({
            "general.architecture": "llama",
            "llama.embedding_length": 8,
            "llama.feed_forward_length": 8,
            "llama.block_count": 1,
            "llama.context_length": 8,
            "llama.attention.head_count": 1,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
        });
        let layers = [&settings].into_iter().chain(layers);
        let mut keys: serde_json::Map<_, _> =
            layers.flat_map(|layer| layer.as_object().unwrap().clone()).collect();
        keys.retain(|_, value| !value.is_null());

        let count = |count: usize| (count as u64).to_le_bytes();
        let string = |text: &str| typed(&text.into(), false).1;
        let mut bytes = [&b"GGUF"[..], &3u32.to_le_bytes(), &count(1), &count(keys.len())].concat();
        for (key, value) in &keys {
            let (kind, payload) = typed(value, false);
            bytes.extend([&string(key)[..], &kind.to_le_bytes(), &payload].concat());
        }
        // One F32 tensor of 1 x 8, at offset 0.
        bytes.extend(
            [&string("token_embd.weight")[..], &2u32.to_le_bytes(), &count(8), &count(1), &[0; 12]].concat(),
        );
        bytes.resize(bytes.len().next_multiple_of(32) + 32, 0);

        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.gguf");
        fs::write(&path, bytes).unwrap();
        Self { path, _folder: Some(folder) }
    }

    pub fn open(&self) -> Checkpoint {
        let llama = Format { gguf: Some(GgufFormat::named("llama")), ..Format::named("llama") };
        Checkpoint::open(self.path.to_str().unwrap(), &[llama]).unwrap()
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::load(&self.open()).unwrap().unwrap()
    }

    pub fn template(&self, choice: Option<&str>) -> ChatTemplate {
        ChatTemplate::load(&self.open(), choice).unwrap().unwrap()
    }
}

/// A value's GGUF type and bytes. llama.cpp wants single integers unsigned, and those in arrays signed.
fn typed(value: &Value, in_array: bool) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let head =
                [&typed(&items[0], true).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| typed(item, true).1)).collect())
        }
        number => match number.as_u64() {
            Some(integer) => (4 + u32::from(in_array), (integer as u32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}

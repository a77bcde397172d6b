//! A model's settings, under the keys of Hugging Face's `config.json`.

mod rope;
mod scaling;
mod window;

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(crate) use rope::MAX_HEAD_DIM;
pub use rope::Rotary;

use crate::family::{Family, GEMMA3};
use crate::file::read_json;
use crate::{Error, Result};

/// `config.json`, or the same keys made from a GGUF file. A null is a missing key, the keys of
/// `text_config` stand at the top, and a known family's defaults are filled in.
#[derive(Clone, Debug)]
pub struct Config {
    /// The file to name in errors.
    path: PathBuf,
    model_type: String,
    pub(crate) values: Value,
    /// What each rotary frequency is divided by: GGUF's form of Llama 3's scaling.
    pub(crate) rope_divisors: Option<Vec<f32>>,
    /// Multiplies every layer's cosines and sines, on top of what its scaling does: GGUF's `attn_factor`.
    pub(crate) rope_gain: f32,
}

impl Config {
    /// Reads a `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(path, read_json(path)?)
    }

    pub(crate) fn new(path: &Path, mut values: Map<String, Value>) -> Result<Self> {
        let is_multimodal_gemma = values.get("model_type").is_some_and(|name| name == "gemma3");
        if let Some(Value::Object(text)) = values.remove("text_config") {
            for (key, value) in text {
                // Generation goes by the whole model's stop tokens, which may be more than the text model's.
                let yields = value.is_null() || key == "eos_token_id";
                if !yields || values.get(&key).is_none_or(Value::is_null) {
                    values.insert(key, value);
                }
            }
        }
        if is_multimodal_gemma {
            values.insert("model_type".into(), GEMMA3.into());
            // `transformers` caps the logits of the text-only model alone.
            values.remove("final_logit_softcapping");
        }
        let Some(model_type) = values.get("model_type").and_then(Value::as_str).map(String::from) else {
            return Err(Error::setting(path, "`model_type` is missing, so the architecture is unknown"));
        };
        Family::of(&model_type).complete(&mut values).map_err(|problem| Error::setting(path, problem))?;
        drop_nulls(&mut values);
        Ok(Self { path: path.into(), model_type, values: values.into(), rope_divisors: None, rope_gain: 1.0 })
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The settings as a struct of the model's own.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.values).map_err(|error| {
            self.error(match error.path().iter().next() {
                Some(key) => format!("`{key}`: {}", error.inner()),
                None => error.inner().to_string(),
            })
        })
    }

    /// One setting. A value of the wrong type is an error.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).map(T::deserialize);
        value.transpose().map_err(|error| self.error(format!("`{key}`: {error}")))
    }

    pub(crate) fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(format!("`{key}` is missing")))
    }

    pub(crate) fn family(&self) -> &'static Family {
        Family::of(&self.model_type)
    }

    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.values[key] = value;
    }

    pub(crate) fn error(&self, problem: impl Into<String>) -> Error {
        Error::setting(&self.path, problem)
    }
}

fn drop_nulls(values: &mut Map<String, Value>) {
    values.retain(|_, value| !value.is_null());
    values.values_mut().filter_map(Value::as_object_mut).for_each(drop_nulls);
}

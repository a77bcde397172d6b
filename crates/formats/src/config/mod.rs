//! A model's settings, under the keys of Hugging Face's `config.json`.

mod rope;
mod window;

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::file::read_json;
use crate::{Error, Result};

/// `config.json`, or the same keys made from a GGUF file. A null is a missing key, and the keys of
/// `text_config` stand at the top.
#[derive(Clone, Debug)]
pub struct Config {
    /// The file to name in errors.
    path: PathBuf,
    model_type: String,
    values: Value,
    /// What each rotary frequency is divided by: GGUF's form of Llama 3's scaling.
    pub(crate) rope_divisors: Option<Vec<f32>>,
}

impl Config {
    /// Reads a `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(path, read_json(path)?)
    }

    pub(crate) fn new(path: &Path, mut values: Map<String, Value>) -> Result<Self> {
        if let Some(Value::Object(text)) = values.remove("text_config") {
            for (key, value) in text {
                if !value.is_null() || !values.contains_key(&key) {
                    values.insert(key, value);
                }
            }
        }
        let Some(model_type) = values.get("model_type").and_then(Value::as_str).map(String::from) else {
            return Err(Error::setting(path, "`model_type` is missing, so the architecture is unknown"));
        };
        for &(key, default) in defaults_unlike_null(&model_type) {
            values.entry(key).or_insert(default.into());
        }
        drop_nulls(&mut values);
        Ok(Self { path: path.into(), model_type, values: values.into(), rope_divisors: None })
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The settings as a struct of the model's own.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        // Through text, since the line of an error is the only way to learn which key it concerns.
        let text = format!("{:#}", self.values);
        serde_json::from_str(&text).map_err(|error| {
            let message = error.to_string();
            let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
            self.error(match top_level_key(&text, error.line()) {
                Some(key) => format!("`{key}`: {message}"),
                None => message.into(),
            })
        })
    }

    /// One setting. A value of the wrong type is an error.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).map(T::deserialize);
        value.transpose().map_err(|error| self.error(format!("`{key}`: {error}")))
    }

    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.values[key] = value;
    }

    pub(crate) fn error(&self, problem: impl Into<String>) -> Error {
        Error::setting(&self.path, problem)
    }
}

/// The keys to which `transformers` gives one meaning when they are missing and another when null.
fn defaults_unlike_null(model_type: &str) -> &'static [(&'static str, u64)] {
    match model_type {
        "mistral" | "ministral" => &[("sliding_window", 4096), ("num_key_value_heads", 8)],
        _ => &[],
    }
}

fn drop_nulls(values: &mut Map<String, Value>) {
    values.retain(|_, value| !value.is_null());
    values.values_mut().filter_map(Value::as_object_mut).for_each(drop_nulls);
}

/// The key whose value holds a line of pretty-printed JSON. The closing brace belongs to none.
fn top_level_key(text: &str, line: usize) -> Option<&str> {
    let starts = text.lines().take(line).filter(|line| *line == "}" || line.starts_with("  \""));
    starts.last()?.split('"').nth(1)
}

//! Making the settings say what their family would do with them.

use serde_json::{Map, Value};

use super::{Config, TEXT_CONFIG};
use crate::Result;

impl Config {
    pub(crate) fn completed(mut self) -> Result<Self> {
        let format = self.format;
        self.lift_text_config();
        for (key, default) in self.defaults()? {
            self.values.entry(key).or_insert(default);
        }
        format.ignored.iter().for_each(|key| self.remove(key));
        drop_nulls(&mut self.values);
        for &(key, supported) in format.fixed {
            if let Some(value) = self.values.get(key).map(Value::to_string).filter(|value| value != supported)
            {
                return Err(self.error(format!("`{key}` is {value}; only {supported} is supported")));
            }
        }
        for &(usual, own) in format.aliases {
            if let Some(value) = self.values.get(usual).or(self.values.get(own)).cloned() {
                self.set(usual, value.clone());
                self.set(own, value);
            }
        }
        (format.complete)(&mut self)?;
        drop_nulls(&mut self.values);
        if format.has_defaults() {
            self.derive_heads();
        }
        self.values.insert("model_type".into(), self.model_type.clone().into());
        Ok(self)
    }

    /// A `config.json` that gives these settings again: what was null is null, so that no default takes its place.
    pub(crate) fn to_json(&self) -> Result<String> {
        let nulls = self.defaults()?.into_iter().map(|(key, _)| (key, Value::Null));
        Ok(Value::from_iter(nulls.chain(self.values.clone())).to_string())
    }

    fn defaults(&self) -> Result<Map<String, Value>> {
        serde_json::from_str(self.format.defaults.unwrap_or("{}"))
            .map_err(|error| self.error(format!("the defaults of `{}`: {error}", self.model_type)))
    }

    fn lift_text_config(&mut self) {
        let Some(Value::Object(text)) = self.values.get(TEXT_CONFIG).cloned() else { return };
        for (key, value) in text {
            // Generation goes by the whole model's stop tokens, which may be more than the text model's.
            let yields = value.is_null() || matches!(&*key, "eos_token_id" | "model_type" | TEXT_CONFIG);
            if !yields || self.values.get(&key).is_none_or(Value::is_null) {
                self.values.insert(key, value);
            }
        }
    }

    /// Unless it is said otherwise, the heads share the width and each has its own keys.
    fn derive_heads(&mut self) {
        let number = |key| self.values.get(key).and_then(Value::as_u64);
        if let (Some(width), Some(heads @ 1..)) = (number("hidden_size"), number("num_attention_heads")) {
            self.values.entry("head_dim").or_insert((width / heads).into());
            self.values.entry("num_key_value_heads").or_insert(heads.into());
        }
    }
}

fn drop_nulls(values: &mut Map<String, Value>) {
    values.retain(|_, value| !value.is_null());
    values.values_mut().filter_map(Value::as_object_mut).for_each(drop_nulls);
}

//! How a model's authors ask for it to be sampled and stopped.

use std::ops::RangeInclusive;

use portfire_formats::Checkpoint;
use portfire_formats::gguf::{Fields, Metadata};
use serde_json::{Value, json};

use crate::files::{JsonObject, read_object};
use crate::named_tokens::gguf_id;
use crate::{Error, Result, Tokenizer};

/// A model's own generation settings. `None` means that it states none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Defaults {
    /// In ascending order.
    pub stop_tokens: Vec<u32>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps every token.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}

/// Where settings are kept, and under which keys.
struct Source {
    name: &'static str,
    temperature: &'static str,
    top_k: &'static str,
    top_p: &'static str,
    min_p: &'static str,
    /// Settings that Portfire does not apply, each with the number at which it does nothing.
    unapplied: &'static [(&'static str, f64)],
}

const GENERATION_CONFIG: Source = Source {
    name: "generation_config.json",
    temperature: "temperature",
    top_k: "top_k",
    top_p: "top_p",
    min_p: "min_p",
    unapplied: &[
        ("repetition_penalty", 1.0),
        ("encoder_repetition_penalty", 1.0),
        ("presence_penalty", 0.0),
        ("frequency_penalty", 0.0),
        ("no_repeat_ngram_size", 0.0),
        ("typical_p", 1.0),
        ("top_h", 0.0),
        ("epsilon_cutoff", 0.0),
        ("eta_cutoff", 0.0),
        ("penalty_alpha", 0.0),
        ("guidance_scale", 1.0),
        ("num_beams", 1.0),
        ("min_length", 0.0),
        ("min_new_tokens", 0.0),
        ("exponential_decay_length_penalty", f64::NAN),
        ("forced_bos_token_id", f64::NAN),
        ("forced_eos_token_id", f64::NAN),
        ("bad_words_ids", f64::NAN),
        ("suppress_tokens", f64::NAN),
        ("begin_suppress_tokens", f64::NAN),
        ("sequence_bias", f64::NAN),
        ("stop_strings", f64::NAN),
    ],
};

const GGUF: Source = Source {
    name: "the GGUF file",
    temperature: "general.sampling.temp",
    top_k: "general.sampling.top_k",
    top_p: "general.sampling.top_p",
    min_p: "general.sampling.min_p",
    unapplied: &[
        ("general.sampling.penalty_repeat", 1.0),
        ("general.sampling.xtc_probability", 0.0),
        ("general.sampling.mirostat", 0.0),
    ],
};

impl Defaults {
    /// Reads the model's settings, and logs a warning for those that Portfire does not apply.
    pub fn load(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let mut stop_tokens = stop_ids("config.json", checkpoint.config().get("eos_token_id")?.as_ref())?;
        stop_tokens.extend(tokenizer.map_or(&[][..], Tokenizer::stop_tokens));

        let (source, settings) = if let Some(metadata) = checkpoint.metadata() {
            for role in ["eos", "eot", "eom"] {
                stop_tokens.extend(gguf_id(metadata, role)?);
            }
            (GGUF, gguf_settings(metadata))
        } else {
            let file = checkpoint.folder().map(|folder| read_object(&folder.join(GENERATION_CONFIG.name)));
            (GENERATION_CONFIG, file.transpose()?.unwrap_or_default())
        };
        stop_tokens.extend(stop_ids(source.name, settings.get("eos_token_id"))?);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        source.warn_of_unapplied(&settings);
        Ok(Self { stop_tokens, ..source.sampling(&settings)? })
    }

    pub(crate) fn state_sampling(&self, fields: &mut Fields) {
        for (key, value) in
            [(GGUF.temperature, self.temperature), (GGUF.top_p, self.top_p), (GGUF.min_p, self.min_p)]
        {
            value.into_iter().for_each(|value| fields.set(key, value));
        }
        if let Some(count) = self.top_k {
            fields.set(GGUF.top_k, i32::try_from(count).unwrap_or(0));
        }
    }
}

impl Source {
    fn sampling(&self, settings: &JsonObject) -> Result<Defaults> {
        let number = |key: &'static str, range: RangeInclusive<f64>, expected| {
            let Some(value) = settings.get(key) else { return Ok(None) };
            match value.as_f64() {
                Some(number) if range.contains(&number) => Ok(Some(number as f32)),
                _ => Err(Error::Setting { origin: self.name, key, value: value.to_string(), expected }),
            }
        };
        let is_greedy = settings.get("do_sample") == Some(&Value::Bool(false));
        let temperature = number(self.temperature, 0.0..=f32::MAX.into(), "a number, 0 or more")?;
        Ok(Defaults {
            stop_tokens: Vec::new(),
            temperature: if is_greedy { Some(0.0) } else { temperature },
            // Some models write -1 for "every token", which the cast turns into 0.
            top_k: number(self.top_k, -1.0..=f64::MAX, "a number of tokens")?.map(|count| count as usize),
            top_p: number(self.top_p, 0.0..=1.0, "between 0 and 1")?,
            min_p: number(self.min_p, 0.0..=1.0, "between 0 and 1")?,
        })
    }

    fn warn_of_unapplied(&self, settings: &JsonObject) {
        for &(key, neutral) in self.unapplied {
            let has_effect = |value: &&Value| value.as_f64() != Some(neutral) && **value != json!([]);
            if let Some(value) = settings.get(key).filter(has_effect) {
                // GGUF stores f32, whose widened digits would be noise.
                let value =
                    value.as_f64().map_or_else(|| value.to_string(), |number| (number as f32).to_string());
                log::warn!("{} sets {key} to {value}, which Portfire does not apply", self.name);
            }
        }
    }
}

fn gguf_settings(metadata: &Metadata) -> JsonObject {
    let unapplied = GGUF.unapplied.iter().map(|&(key, _)| key);
    let keys = [GGUF.temperature, GGUF.top_k, GGUF.top_p, GGUF.min_p].into_iter().chain(unapplied);
    let mut settings: JsonObject = keys
        .filter_map(|key| {
            let value = metadata.integer(key).map(Value::from).or(metadata.float(key).map(Value::from))?;
            Some((key.into(), value))
        })
        .collect();
    // Converters have long left these out, and llama.cpp has had defaults of its own for them.
    let cuts = [(GGUF.top_k, json!(40)), (GGUF.top_p, json!(0.95)), (GGUF.min_p, json!(0.05))];
    if !cuts.iter().any(|(key, _)| settings.contains_key(*key)) {
        settings.extend(cuts.map(|(key, value)| (key.into(), value)));
    }
    settings
}

/// `eos_token_id` is one id or a list of them. A negative id stands for none.
fn stop_ids(origin: &'static str, value: Option<&Value>) -> Result<Vec<u32>> {
    let Some(value) = value else { return Ok(Vec::new()) };
    let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let ids: Vec<i64> =
        ids.iter().map(Value::as_i64).collect::<Option<_>>().ok_or_else(|| Error::Setting {
            origin,
            key: "eos_token_id",
            value: value.to_string(),
            expected: "a token id or a list of them",
        })?;
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

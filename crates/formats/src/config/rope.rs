//! The frequencies of rotary position embedding.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::Config;
use crate::Result;

const DEFAULT_THETA: f64 = 10_000.0;

impl Config {
    /// The radians per position of each of a head's `head_dim / 2` pairs, scaling included.
    pub fn rope_frequencies(&self, head_dim: usize) -> Result<Vec<f64>> {
        let rope = Rope::new(self)?;
        rope.require_whole_head(head_dim)?;
        let theta = rope.number("rope_theta")?.unwrap_or(DEFAULT_THETA);
        let mut frequencies: Vec<_> =
            (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64)).collect();
        match rope.kind()? {
            "default" => {}
            "linear" => {
                let factor = rope.required("factor")?;
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            "llama3" => rope.slow_long_waves(&mut frequencies)?,
            kind => {
                return Err(self.error(format!(
                    "`{}` of type `{kind}` is not supported; the supported types are default, linear and llama3",
                    rope.key
                )));
            }
        }
        if let Some(divisors) = &self.rope_divisors {
            if divisors.len() != frequencies.len() || !divisors.iter().all(|d| d.is_finite() && *d > 0.0) {
                return Err(self.error(format!("`rope_freqs` must be {} positive numbers", head_dim / 2)));
            }
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, &by)| *frequency /= f64::from(by));
        }
        Ok(frequencies)
    }
}

/// The rotary settings, under either spelling.
struct Rope<'a> {
    config: &'a Config,
    key: &'static str,
    settings: Map<String, Value>,
}

impl<'a> Rope<'a> {
    /// A file with both spellings has had the old one added by hand, so that one wins key by key.
    fn new(config: &'a Config) -> Result<Self> {
        let mut rope = Self { config, key: "rope_parameters", settings: Map::new() };
        for key in ["rope_parameters", "rope_scaling"] {
            let Some(mut settings) = config.get::<Map<_, _>>(key)? else { continue };
            if let Some((layers, _)) = settings.iter().find(|(_, value)| value.is_object()) {
                return Err(config.error(format!("a separate `{key}` for `{layers}` is not supported")));
            }
            if let Some(kind) = settings.remove("type") {
                settings.entry("rope_type").or_insert(kind);
            }
            if settings.contains_key("factor") && !settings.contains_key("rope_type") {
                return Err(config.error(format!("`{key}` has a `factor` but no `rope_type`")));
            }
            rope.key = key;
            rope.settings.extend(settings);
        }
        Ok(rope)
    }

    fn kind(&self) -> Result<&str> {
        let Some(kind) = self.settings.get("rope_type") else { return Ok("default") };
        kind.as_str().ok_or_else(|| self.config.error(format!("`rope_type` must be a name, not {kind}")))
    }

    /// A positive number from the rotary settings, or else from the top level.
    fn number(&self, key: &str) -> Result<Option<f64>> {
        let Some(value) = self.settings.get(key).or(self.config.values.get(key)) else { return Ok(None) };
        match value.as_f64() {
            Some(number) if number > 0.0 => Ok(Some(number)),
            _ => Err(self.config.error(format!("`{key}` must be a positive number, not {value}"))),
        }
    }

    fn required(&self, key: &str) -> Result<f64> {
        self.number(key)?.ok_or_else(|| self.config.error(format!("`{}` lacks `{key}`", self.key)))
    }

    fn require_whole_head(&self, head_dim: usize) -> Result<()> {
        const MAX_HEAD_DIM: usize = 1 << 16;
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            let problem = format!("`head_dim` is {head_dim}; it must be even, from 2 to {MAX_HEAD_DIM}");
            return Err(self.config.error(problem));
        }
        for (key, whole) in
            [("partial_rotary_factor", 1.0), ("rotary_pct", 1.0), ("rotary_dim", head_dim as f64)]
        {
            if let Some(part) = self.number(key)?.filter(|&part| part != whole) {
                let problem = format!("`{key}` is {part}, and rotating part of a head is not supported");
                return Err(self.config.error(problem));
            }
        }
        Ok(())
    }

    /// Llama 3: a wave that turns few times within the trained context is slowed by `factor`, one that
    /// turns many times is kept, and those between are blended.
    fn slow_long_waves(&self, frequencies: &mut [f64]) -> Result<()> {
        let factor = self.required("factor")?;
        let (few, many) = (self.required("low_freq_factor")?, self.required("high_freq_factor")?);
        let context = match self.number("original_max_position_embeddings")? {
            Some(context) => context,
            None => self.required("max_position_embeddings")?,
        };
        if many < few {
            return Err(self.config.error("`high_freq_factor` is less than `low_freq_factor`"));
        }
        for frequency in frequencies {
            let turns = context * *frequency / TAU;
            let kept = if turns >= many { 1.0 } else { ((turns - few) / (many - few)).max(0.0) };
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }
}

//! The ways of stretching rotary position embedding over a longer context than it was trained on.

use std::f64::consts::TAU;

use super::rope::{Rope, Rotary};
use crate::Result;

impl Rope<'_> {
    /// Every wave is slowed by `factor`.
    pub fn linear(&self, rotary: &mut Rotary) -> Result<()> {
        let factor = self.required("factor")?;
        rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        Ok(())
    }

    /// The waves are those of a whole head, and all but the fastest `partial_rotary_factor` of them stand still.
    pub fn proportional(&self, rotary: &mut Rotary) -> Result<()> {
        let (part, factor) = (self.number("partial_rotary_factor")?, self.number("factor")?.unwrap_or(1.0));
        let turning = (part.unwrap_or(1.0) * rotary.frequencies.len() as f64) as usize;
        for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
            *frequency = if pair < turning { *frequency / factor } else { 0.0 };
        }
        Ok(())
    }

    /// A wave that turns few times within the trained context is slowed by `factor`, one that turns many
    /// times is kept, and those between are blended.
    pub fn llama3(&self, rotary: &mut Rotary) -> Result<()> {
        let factor = self.required("factor")?;
        let (few, many) = (self.required("low_freq_factor")?, self.required("high_freq_factor")?);
        let context = self.trained_context()?;
        if many < few {
            return Err(self.config.error("`high_freq_factor` is less than `low_freq_factor`"));
        }
        for frequency in &mut rotary.frequencies {
            let turns = context * *frequency / TAU;
            let kept = if turns >= many { 1.0 } else { ((turns - few) / (many - few)).max(0.0) };
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }

    /// As Llama 3, but the blend is linear in the pair's number, and attention is sharpened.
    pub fn yarn(&self, rotary: &mut Rotary, width: usize) -> Result<()> {
        let (factor, context, theta) = (self.stretch()?, self.trained_context()?, self.theta()?);
        let pair_turning = |turns: f64| width as f64 / 2.0 * (context / (turns * TAU)).log(theta);
        let mut first = pair_turning(self.unless_zero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_turning(self.unless_zero("beta_slow")?.unwrap_or(1.0));
        if !(first.is_finite() && last.is_finite()) {
            return Err(self.config.error(format!("yarn cannot scale a `rope_theta` of {theta}")));
        }
        if self.get("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
        let span = if first == last { 0.001 } else { last - first };
        for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - first) / span).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / factor;
        }

        let usual = match (self.unless_zero("mscale")?, self.unless_zero("mscale_all_dim")?) {
            (Some(rotated), Some(all)) => self.sharpening(rotated)? / self.sharpening(all)?,
            _ => self.sharpening(1.0)?,
        };
        self.set_factor(rotary, usual)
    }

    /// YaRN's `mscale`. The paper's `weight` is one.
    pub fn sharpening(&self, weight: f64) -> Result<f64> {
        Ok(1.0 + 0.1 * weight * self.stretch()?.max(1.0).ln())
    }

    /// Each wave is slowed by a factor of its own, from one list within the trained context and from
    /// another beyond it.
    pub fn longrope(&self, rotary: &mut Rotary) -> Result<()> {
        let context = self.trained_context()?;
        let slowed =
            |key| self.divided(&rotary.frequencies, &self.get::<Vec<_>>(key)?.unwrap_or_default(), key);
        let (short, long) = (slowed("short_factor")?, slowed("long_factor")?);
        (rotary.frequencies, rotary.long) = (short, Some((context as usize, long)));
        self.set_factor(rotary, (1.0 + self.stretch()?.max(1.0).log(context)).sqrt())
    }

    pub fn divided(&self, frequencies: &[f64], divisors: &[f64], key: &str) -> Result<Vec<f64>> {
        if divisors.len() != frequencies.len() || !divisors.iter().all(|by| by.is_finite() && *by > 0.0) {
            return Err(self.config.error(format!("`{key}` must be {} positive numbers", frequencies.len())));
        }
        Ok(frequencies.iter().zip(divisors).map(|(frequency, by)| frequency / by).collect())
    }

    fn set_factor(&self, rotary: &mut Rotary, usual: f64) -> Result<()> {
        rotary.factor = self.number("attention_factor")?.unwrap_or(usual) as f32;
        if !rotary.factor.is_finite() {
            return Err(self.config.error(format!("`attention_factor` comes to {}", rotary.factor)));
        }
        Ok(())
    }

    pub fn trained_context(&self) -> Result<f64> {
        self.number("original_max_position_embeddings")?
            .map_or_else(|| self.required("max_position_embeddings"), Ok)
    }

    /// How many times longer the context has become.
    pub fn stretch(&self) -> Result<f64> {
        match self.number("factor")? {
            Some(factor) => Ok(factor),
            None => Ok(self.required("max_position_embeddings")? / self.trained_context()?),
        }
    }

    /// For the settings that `transformers` takes as unset when they are zero.
    fn unless_zero(&self, key: &str) -> Result<Option<f64>> {
        if self.get(key)? == Some(0.0) { Ok(None) } else { self.number(key) }
    }
}

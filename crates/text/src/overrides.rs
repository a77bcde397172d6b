//! A caller's sampling settings, completed from the model's.

use portfire_sched::SamplingParams;

use crate::Defaults;

#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingOverrides {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
}

impl SamplingOverrides {
    pub fn sampling(&self, defaults: &Defaults) -> Result<SamplingParams, String> {
        // Where a model says nothing: a little cooler than its raw distribution.
        let temperature = self.temperature.or(defaults.temperature).unwrap_or(0.8);
        let (top_p, min_p) =
            (self.top_p.or(defaults.top_p).unwrap_or(1.0), self.min_p.or(defaults.min_p).unwrap_or(0.0));
        for (name, value, most) in
            [("the temperature", temperature, 1000.0), ("top-p", top_p, 1.0), ("min-p", min_p, 1.0)]
        {
            if !(0.0..=most).contains(&value) {
                return Err(format!("{name} must be from 0 to {most}, not {value}"));
            }
        }
        Ok(SamplingParams {
            // Any colder, and its inverse could overflow.
            temperature: if temperature < 1e-6 { 0.0 } else { temperature },
            top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
            top_p,
            min_p,
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        })
    }
}

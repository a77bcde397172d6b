//! The built-in model families, one to a file.

mod llama;

use portfire_nn::{Error, Model, Result, Weights};

type Load = fn(&Weights) -> Result<Box<dyn Model>>;

/// Each `model_type` of `config.json`, or architecture of a GGUF file.
const FAMILIES: [(&str, Load); 2] = [("llama", llama::load), ("mistral", llama::load)];

/// The built-in model that the checkpoint's settings name.
pub fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let model_type = weights.config().model_type();
    let Some((_, load)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(Error::Setting(format!(
            "the architecture `{model_type}` is not supported; these are: {known}"
        )));
    };
    load(weights)
}

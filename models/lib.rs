//! The built-in model families, one to a file.

mod bert;
mod gemma3;
mod granite;
mod llama;
mod mixtral;
mod phi3;
mod qwen;
mod whisper;

use portfire_nn::{Encoder, Model, Result, SpeechModel, Weights};

pub type Load<T> = fn(&Weights) -> Result<Box<T>>;

/// Each under the `model_type` of its `config.json`.
pub const DECODERS: [(&str, Load<dyn Model>); 9] = [
    ("gemma3_text", gemma3::load),
    ("granitemoe", granite::load),
    ("llama", llama::load),
    ("mistral", llama::load),
    ("mixtral", mixtral::load),
    ("phi3", phi3::load),
    ("qwen2", qwen::load_qwen2),
    ("qwen3", qwen::load_qwen3),
    ("qwen3_moe", qwen::load_qwen3_moe),
];

pub const ENCODERS: [(&str, Load<dyn Encoder>); 1] = [("bert", bert::load)];

pub const SPEECH: [(&str, Load<dyn SpeechModel>); 1] = [("whisper", whisper::load)];

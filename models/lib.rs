//! The built-in model families, one to a file.

mod bert;
mod gemma3;
mod llama;
mod phi3;
mod qwen;
mod whisper;

use portfire_nn::{Encoder, Model, Result, SpeechModel, Weights};

pub type Load<T> = fn(&Weights) -> Result<Box<T>>;

/// Each under the `model_type` of its `config.json`.
pub const DECODERS: [(&str, Load<dyn Model>); 6] = [
    ("gemma3_text", gemma3::load),
    ("llama", llama::load),
    ("mistral", llama::load),
    ("phi3", phi3::load),
    ("qwen2", qwen::load_qwen2),
    ("qwen3", qwen::load_qwen3),
];

pub const ENCODERS: [(&str, Load<dyn Encoder>); 1] = [("bert", bert::load)];

pub const SPEECH: [(&str, Load<dyn SpeechModel>); 1] = [("whisper", whisper::load)];

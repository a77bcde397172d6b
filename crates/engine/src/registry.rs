//! Which code builds a checkpoint's `model_type`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use portfire_formats::Checkpoint;
use portfire_nn::{Encoder, Model, SpeechModel, Weights};

use crate::{Error, Result};

pub type Build<T> = Arc<dyn Fn(&Weights) -> portfire_nn::Result<Box<T>> + Send + Sync>;

#[derive(Clone)]
pub enum Family {
    Decoder(Build<dyn Model>),
    Encoder(Build<dyn Encoder>),
    Speech(Build<dyn SpeechModel>),
}

impl Family {
    /// For a model that was asked to do `wanted`, which is another family's work.
    pub fn refusal(&self, checkpoint: &Checkpoint, wanted: &str) -> Error {
        let work = match self {
            Self::Decoder(_) => "generates text, with `chat` or `generate`",
            Self::Encoder(_) => "is a sentence encoder, for `embed`",
            Self::Speech(_) => "hears speech, with `transcribe`",
        };
        Error::Model(format!("a `{}` model cannot {wanted}\n  it {work}", checkpoint.config().model_type()))
    }
}

fn families() -> MutexGuard<'static, BTreeMap<String, Family>> {
    static FAMILIES: LazyLock<Mutex<BTreeMap<String, Family>>> = LazyLock::new(|| {
        let decoders =
            portfire_models::DECODERS.map(|(name, load)| (name.into(), Family::Decoder(Arc::new(load))));
        let encoders =
            portfire_models::ENCODERS.map(|(name, load)| (name.into(), Family::Encoder(Arc::new(load))));
        let speech =
            portfire_models::SPEECH.map(|(name, load)| (name.into(), Family::Speech(Arc::new(load))));
        Mutex::new(decoders.into_iter().chain(encoders).chain(speech).collect())
    });
    FAMILIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, `load` builds every checkpoint with this `model_type`, even one that is built in.
///
/// It is called twice for each model: first with no matrices read, to learn what memory the model needs.
pub fn register<M: Model + 'static>(model_type: &str, load: fn(&Weights) -> portfire_nn::Result<M>) {
    families()
        .insert(model_type.into(), Family::Decoder(Arc::new(move |weights| Ok(Box::new(load(weights)?)))));
}

/// As [`register`], for a model that embeds texts.
pub fn register_encoder<E: Encoder + 'static>(
    model_type: &str,
    load: fn(&Weights) -> portfire_nn::Result<E>,
) {
    families()
        .insert(model_type.into(), Family::Encoder(Arc::new(move |weights| Ok(Box::new(load(weights)?)))));
}

pub fn family(checkpoint: &Checkpoint) -> Result<Family> {
    let (families, model_type) = (families(), checkpoint.config().model_type());
    families.get(model_type).cloned().ok_or_else(|| {
        let known = families.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        Error::Model(format!(
            "the model type `{model_type}` is not supported; the supported types are {known}\n  \
             docs/custom-models.md shows how to add one"
        ))
    })
}

pub fn decoder(checkpoint: &Checkpoint) -> Result<Build<dyn Model>> {
    match family(checkpoint)? {
        Family::Decoder(build) => Ok(build),
        other => Err(other.refusal(checkpoint, "generate text")),
    }
}

pub fn encoder(checkpoint: &Checkpoint) -> Result<Build<dyn Encoder>> {
    match family(checkpoint)? {
        Family::Encoder(build) => Ok(build),
        other => Err(other.refusal(checkpoint, "embed texts")),
    }
}

pub fn speech(checkpoint: &Checkpoint) -> Result<Build<dyn SpeechModel>> {
    match family(checkpoint)? {
        Family::Speech(build) => Ok(build),
        other => Err(other.refusal(checkpoint, "transcribe")),
    }
}

//! Which code builds a checkpoint's `model_type`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use portfire_formats::Config;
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
    pub fn refusal(&self, config: &Config, wanted: &str) -> Error {
        let work = match self {
            Self::Decoder(_) => "generates text, with `chat` or `generate`",
            Self::Encoder(_) => "is a sentence encoder, for `embed`",
            Self::Speech(_) => "hears speech, with `transcribe`",
        };
        Error::Model(format!("a `{}` model cannot {wanted}\n  it {work}", config.model_type()))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    BuiltIn,
    Registered,
}

fn families() -> MutexGuard<'static, BTreeMap<String, (Family, Origin)>> {
    static FAMILIES: LazyLock<Mutex<BTreeMap<String, (Family, Origin)>>> = LazyLock::new(|| {
        let decoders =
            portfire_models::DECODERS.map(|(name, load)| (name.into(), Family::Decoder(Arc::new(load))));
        let encoders =
            portfire_models::ENCODERS.map(|(name, load)| (name.into(), Family::Encoder(Arc::new(load))));
        let speech =
            portfire_models::SPEECH.map(|(name, load)| (name.into(), Family::Speech(Arc::new(load))));
        let all = decoders.into_iter().chain(encoders).chain(speech);
        Mutex::new(all.map(|(name, family)| (name, (family, Origin::BuiltIn))).collect())
    });
    FAMILIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, `load` builds every checkpoint with this `model_type`, even one that is built in.
///
/// It is called twice for each model: first with no matrices read, to learn what memory the model needs.
pub fn register<M: Model + 'static>(model_type: &str, load: fn(&Weights) -> portfire_nn::Result<M>) {
    let family = Family::Decoder(Arc::new(move |weights| Ok(Box::new(load(weights)?))));
    families().insert(model_type.into(), (family, Origin::Registered));
}

/// As [`register`], for a model that embeds texts.
pub fn register_encoder<E: Encoder + 'static>(
    model_type: &str,
    load: fn(&Weights) -> portfire_nn::Result<E>,
) {
    let family = Family::Encoder(Arc::new(move |weights| Ok(Box::new(load(weights)?))));
    families().insert(model_type.into(), (family, Origin::Registered));
}

pub fn family(config: &Config) -> Result<Family> {
    let (families, model_type) = (families(), config.model_type());
    let (family, origin) = families.get(model_type).cloned().ok_or_else(|| {
        let known = families.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        Error::Model(format!(
            "the model type `{model_type}` is not supported; the supported types are {known}\n  \
             docs/custom-models.md shows how to add one"
        ))
    })?;
    // A user's own family may well run the head.
    match config.task_head() {
        Some(class) if origin == Origin::BuiltIn => Err(headless(class)),
        _ => Ok(family),
    }
}

pub fn is_built_in(config: &Config) -> bool {
    matches!(families().get(config.model_type()), Some((_, Origin::BuiltIn)))
}

pub fn headless(head: &str) -> Error {
    Error::Model(format!(
        "this checkpoint is a reranker or a classifier (`{head}`), and its head is not supported\n  \
         without the head its answers would mean nothing: use a model that was trained to embed or to generate"
    ))
}

pub fn decoder(config: &Config) -> Result<Build<dyn Model>> {
    match family(config)? {
        Family::Decoder(build) => Ok(build),
        other => Err(other.refusal(config, "generate text")),
    }
}

pub fn encoder(config: &Config) -> Result<Build<dyn Encoder>> {
    match family(config)? {
        Family::Encoder(build) => Ok(build),
        other => Err(other.refusal(config, "embed texts")),
    }
}

pub fn speech(config: &Config) -> Result<Build<dyn SpeechModel>> {
    match family(config)? {
        Family::Speech(build) => Ok(build),
        other => Err(other.refusal(config, "transcribe")),
    }
}

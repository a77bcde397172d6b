//! Which code builds a checkpoint's `model_type`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use portfire_formats::Checkpoint;
use portfire_nn::{Encoder, Model, Weights};

use crate::{Error, Result};

pub type Build<T> = Arc<dyn Fn(&Weights) -> portfire_nn::Result<Box<T>> + Send + Sync>;

#[derive(Clone)]
pub enum Family {
    Decoder(Build<dyn Model>),
    Encoder(Build<dyn Encoder>),
}

fn families() -> MutexGuard<'static, BTreeMap<String, Family>> {
    static FAMILIES: LazyLock<Mutex<BTreeMap<String, Family>>> = LazyLock::new(|| {
        let decoders =
            portfire_models::DECODERS.map(|(name, load)| (name.into(), Family::Decoder(Arc::new(load))));
        let encoders =
            portfire_models::ENCODERS.map(|(name, load)| (name.into(), Family::Encoder(Arc::new(load))));
        Mutex::new(decoders.into_iter().chain(encoders).collect())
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
    let Family::Decoder(build) = family(checkpoint)? else {
        let model_type = checkpoint.config().model_type();
        return Err(Error::Model(format!(
            "a `{model_type}` model embeds texts, and generates none\n  use `embed`"
        )));
    };
    Ok(build)
}

pub fn encoder(checkpoint: &Checkpoint) -> Result<Build<dyn Encoder>> {
    let Family::Encoder(build) = family(checkpoint)? else {
        return Err(Error::Model(format!(
            "a `{}` model generates text, and embeds none\n  \
             use a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2",
            checkpoint.config().model_type()
        )));
    };
    Ok(build)
}

//! The keys under an architecture's prefix, as a family reads and writes them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Field, Fields, Metadata};
use crate::{Error, Result};

/// A file's settings. Their keys are given without the architecture's name: `attention.head_count`.
pub struct GgufKeys<'a> {
    pub(crate) path: &'a Path,
    metadata: &'a Metadata,
    architecture: &'a str,
    asked: RefCell<BTreeSet<String>>,
}

impl<'a> GgufKeys<'a> {
    pub(crate) fn new(path: &'a Path, metadata: &'a Metadata, architecture: &'a str) -> Self {
        Self { path, metadata, architecture, asked: RefCell::default() }
    }

    /// One setting. A value of another type is an error, so that it never passes for a missing one. A list of
    /// flags counts as zeros and ones.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.asked.borrow_mut().insert(key.into());
        let Some(value) = self.metadata.json(&format!("{}.{key}", self.architecture)) else {
            return Ok(None);
        };
        T::deserialize(value).map(Some).map_err(|_| self.error(key, "has an unsupported value"))
    }

    /// One setting, which must be there.
    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// Whether a key is there, with anything but zero.
    pub fn is_on(&self, key: &str) -> bool {
        !matches!(self.get(key), Ok(None | Some(0.0f64)))
    }

    /// A refusal, which names the file. `problem` reads on from the key.
    pub fn error(&self, key: &str, problem: &str) -> Error {
        Error::setting(self.path, format!("`{}.{key}` {problem}", self.architecture))
    }

    pub(crate) fn was_asked_for(&self, key: &str) -> bool {
        self.asked.borrow().contains(key)
    }

    /// Refuses a key that holds anything but one of the `accepted` values.
    pub(crate) fn refuse_unless(&self, key: &str, accepted: &[f64]) -> Result<()> {
        match self.get::<f64>(key)?.filter(|value| !accepted.contains(value)) {
            Some(value) => Err(self.error(key, &format!("is {value}, and that setting is not supported"))),
            None => Ok(()),
        }
    }
}

/// The settings of a file that is being written.
pub struct GgufWriter<'a> {
    pub(crate) architecture: &'a str,
    pub(crate) fields: &'a mut Fields,
}

impl GgufWriter<'_> {
    /// Adds a key after the architecture's name, or replaces it. llama.cpp insists on each value's type: `u32` for
    /// a count, `f32` for a number, and `Vec<i32>` for a count in each layer.
    pub fn set(&mut self, key: &str, value: impl Field) {
        self.fields.set(&format!("{}.{key}", self.architecture), value);
    }
}

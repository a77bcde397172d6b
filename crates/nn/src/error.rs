//! Why a checkpoint does not make a model.

use std::fmt::Display;

/// What loading a layer or a model gives.
pub type Result<T> = std::result::Result<T, Error>;

/// A tensor that is missing or misshapen, or a setting that is impossible or not implemented.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// For a model's own refusal of a checkpoint.
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

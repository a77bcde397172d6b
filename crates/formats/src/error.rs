//! What can go wrong between a model's name and its weights.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },

    /// A file that is not what it should be. `problem` reads on from the file's name.
    #[error("{} {problem}", path.display())]
    File { path: PathBuf, problem: String },

    #[error("{} is truncated: {detail}\n  download it again", path.display())]
    Truncated { path: PathBuf, detail: String },

    /// A name that leads to no usable model. `problem` reads on from the name.
    #[error("{name} {problem}")]
    Model { name: String, problem: String },

    /// A setting that is missing, malformed or not implemented.
    #[error("{}: {problem}", path.display())]
    Setting { path: PathBuf, problem: String },

    #[error("the checkpoint has no tensor named {0}")]
    MissingTensor(String),

    #[error("{} was not written: {reason}", path.display())]
    Export { path: PathBuf, reason: String },

    #[error(transparent)]
    Weights(#[from] portfire_core::Error),
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn damaged(path: &Path, detail: impl Display) -> Self {
        Self::file(path, format!("is damaged: {detail}\n  download it again"))
    }

    pub(crate) fn truncated(path: &Path, detail: String) -> Self {
        Self::Truncated { path: path.into(), detail }
    }

    pub(crate) fn model(name: impl Display, problem: impl Into<String>) -> Self {
        Self::Model { name: name.to_string(), problem: problem.into() }
    }

    pub(crate) fn setting(path: &Path, problem: impl Into<String>) -> Self {
        Self::Setting { path: path.into(), problem: problem.into() }
    }
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

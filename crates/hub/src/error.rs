//! What can go wrong between a hub name and its files.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::time::Duration;

/// When a failed request is worth making again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// No sooner than this.
    After(Duration),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files, or the cache.
    #[error(transparent)]
    Files(#[from] portfire_formats::Error),

    /// `problem` reads on from the name of an environment variable.
    #[error("{name} {problem}")]
    Variable { name: &'static str, problem: &'static str },

    /// The hub, or the way to it. `problem` reads on from the model's name.
    #[error("{name} {problem}")]
    Fetch { name: String, problem: String, retry: Retry },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| portfire_formats::Error::Io { path: path.into(), cause }.into()
    }

    pub(crate) fn fetch(name: impl Display, problem: impl Into<String>) -> Self {
        Self::Fetch { name: name.to_string(), problem: problem.into(), retry: Retry::Never }
    }

    pub(crate) fn retry(mut self, when: Retry) -> Self {
        if let Self::Fetch { retry, .. } = &mut self {
            *retry = when;
        }
        self
    }

    /// Without the advice.
    pub(crate) fn headline(&self) -> String {
        self.to_string().lines().next().unwrap_or_default().into()
    }
}

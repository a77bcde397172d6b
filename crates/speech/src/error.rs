//! Why a transcription cannot begin or go on.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model's files.
    #[error("{0}")]
    Model(String),
    /// A setting that this model cannot follow.
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    Text(#[from] portfire_text::Error),
}

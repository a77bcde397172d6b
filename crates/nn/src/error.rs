//! Why a checkpoint does not make a model.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] portfire_formats::Error),
    #[error("the checkpoint has no tensor `{0}`, which its settings call for")]
    Missing(String),
    #[error("tensor `{name}` has shape {found:?}, but the model's settings call for {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("tensor `{name}`: {cause}")]
    Tensor { name: String, cause: portfire_formats::Error },
    /// A setting that is impossible, or that changes the result and is not implemented.
    #[error("{0}")]
    Setting(String),
}

//! Why a file gives no samples.

pub type Result<T> = std::result::Result<T, Error>;

/// `problem` reads on from the file's name.
#[derive(Debug, thiserror::Error)]
#[error("{name} {problem}")]
pub struct Error {
    pub(crate) name: String,
    pub(crate) problem: String,
}

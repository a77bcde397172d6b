//! What can go wrong between a model's name and its weights.

use crate::DType;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot convert weights from {from} to {to}: {reason}")]
    Conversion { from: DType, to: DType, reason: String },
}

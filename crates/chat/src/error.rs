//! Why a conversation gives no prompt. Each caller puts these in its own words.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The caller's own fault.
    #[error("{0}")]
    Request(String),
    /// The tokenizer's or the template's refusal.
    #[error("{0}")]
    Text(String),
    /// With the reason.
    #[error("{0}")]
    NoTokenizer(String),
    #[error("this model has no chat template")]
    NoTemplate,
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    TooManyTokens { tokens: usize, context: usize },
    #[error("the prompt has {bytes} bytes, far too many for the context of {context} tokens")]
    TooManyBytes { bytes: usize, context: usize },
    #[error("{0}")]
    Internal(String),
}

/// Refuses the request, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if let false = $condition {
            return Err($crate::Error::Request(format!($($message)+)));
        }
    };
}
pub(crate) use require;

impl Error {
    pub(crate) fn bad(message: impl Display) -> Self {
        Self::Request(message.to_string())
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::Internal(message.to_string())
    }
}

impl From<portfire_text::Error> for Error {
    fn from(error: portfire_text::Error) -> Self {
        Self::Text(error.to_string())
    }
}

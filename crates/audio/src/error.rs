//! Why a file gives no samples.

use std::io::{self, ErrorKind};

use symphonia::core::errors::Error as Cause;

pub type Result<T> = std::result::Result<T, Error>;

/// It reads on from the file's name.
pub(crate) type Problem = String;

pub(crate) const CONVERT: &str = "convert it: ffmpeg -i FILE -ar 16000 -ac 1 converted.flac";
pub(crate) const TRUNCATED: &str = "is truncated: it ends in the middle of its data";

#[derive(Debug, thiserror::Error)]
#[error("{name} {problem}")]
pub struct Error {
    pub(crate) name: String,
    pub(crate) problem: Problem,
}

pub(crate) fn lacking(codec: &str) -> Problem {
    format!("holds {codec}, which Portfire does not decode\n  {CONVERT}")
}

pub(crate) fn is_end(error: &Cause) -> bool {
    matches!(error, Cause::IoError(error) if error.kind() == ErrorKind::UnexpectedEof)
}

pub(crate) fn unreadable(error: io::Error) -> Problem {
    describe(error.into())
}

pub(crate) fn describe(error: Cause) -> Problem {
    match error {
        _ if is_end(&error) => TRUNCATED.into(),
        Cause::IoError(error) => format!("cannot be read: {error}"),
        Cause::Unsupported(what) => {
            format!("is in a form that Portfire does not decode ({what})\n  {CONVERT}")
        }
        error => format!("is damaged or truncated: {error}"),
    }
}

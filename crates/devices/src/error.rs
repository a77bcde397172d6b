//! What can stand in the way of a device.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("'{0}' is not a device: use auto, cpu, cuda[:N], hip[:N] or vulkan[:N]")]
    UnknownDevice(String),
    #[error("'{0}' must name each device once, with no `auto`, and `cpu` only at the end")]
    BadList(String),
    #[error("cannot use {request}: {problem}")]
    Unusable { request: String, problem: Problem },
}

/// Why a device cannot be used, and the way out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

impl Problem {
    pub(crate) fn new(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { what: what.into(), fix: fix.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  {}", self.what, self.fix)
    }
}

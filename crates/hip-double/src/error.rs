//! HIP's error codes, each with the explanation that a driver would not give.

use std::fmt::Display;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// The values of `hipError_t` that the double returns.
#[derive(Clone, Copy, Debug)]
pub enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    InvalidConfiguration = 9,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    NoBinaryForGpu = 209,
    OperatingSystem = 304,
    InvalidHandle = 400,
    IllegalState = 401,
    IllegalAddress = 700,
    LaunchFailure = 719,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    CapturedEvent = 907,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    /// `None` where the code says it all, or where the cause has been printed already.
    pub cause: Option<String>,
}

impl Code {
    pub fn because(self, cause: impl Display) -> Error {
        Error { code: self, cause: Some(cause.to_string()) }
    }
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self { code, cause: None }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Code::OperatingSystem.because(error)
    }
}

impl Error {
    /// Prints the cause, which has no way through the C interface.
    pub fn report(self) -> Code {
        if let Some(cause) = self.cause {
            eprintln!("hip-double: {cause}");
        }
        self.code
    }
}

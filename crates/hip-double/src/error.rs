//! HIP's error codes, each with the explanation that a driver would not give.

use std::ffi::{CStr, c_int};
use std::fmt::Display;

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($name:ident = $value:literal: $text:literal,)*) => {
        /// The values of `hipError_t` that the double returns.
        #[derive(Clone, Copy, Debug)]
        pub enum Code {
            $($name = $value,)*
        }

        pub fn describe(code: c_int) -> &'static CStr {
            match code {
                0 => c"no error",
                $($value => $text,)*
                _ => c"unknown error",
            }
        }
    };
}

codes! {
    InvalidValue = 1: c"invalid argument",
    OutOfMemory = 2: c"out of memory",
    NotInitialized = 3: c"initialization error",
    InvalidConfiguration = 9: c"invalid configuration argument",
    NoDevice = 100: c"no ROCm-capable device is detected",
    InvalidDevice = 101: c"invalid device ordinal",
    InvalidImage = 200: c"device kernel image is invalid",
    NoBinaryForGpu = 209: c"no kernel image is available for execution on the device",
    OperatingSystem = 304: c"OS call failed or operation not supported on this OS",
    InvalidHandle = 400: c"invalid resource handle",
    IllegalState = 401: c"the operation cannot be performed in the present state",
    IllegalAddress = 700: c"an illegal memory access was encountered",
    LaunchFailure = 719: c"unspecified launch failure",
    CaptureUnsupported = 900: c"operation not permitted when stream is capturing",
    CaptureInvalidated = 901: c"operation failed due to a previous error during capture",
    CapturedEvent = 907: c"operation not permitted on an event last recorded in a capturing stream",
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

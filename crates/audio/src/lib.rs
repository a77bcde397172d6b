//! Audio files, log-mel features and subtitles.

mod decode;
mod error;
mod loudness;
mod mel;
mod resample;
mod source;
pub mod subtitles;
mod transcript;

pub use error::{Error, Result};
pub use loudness::{is_steady, quietest_point};
pub use mel::{HOP, Mel};
pub use source::Audio;
pub use transcript::{Segment, Transcript, Word};

/// Samples in a second, of the one channel that models hear.
pub const RATE: usize = 16_000;

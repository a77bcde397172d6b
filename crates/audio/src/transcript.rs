//! What was said, and when.

use serde::Serialize;

/// What was said in one recording.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transcript {
    /// That of all the segments.
    pub text: String,
    /// Such as `en`. `None` if none was given and nothing was said.
    pub language: Option<String>,
    /// In order.
    pub segments: Vec<Segment>,
}

impl Transcript {
    #[doc(hidden)]
    pub fn push(&mut self, segment: Segment) {
        self.text += if self.text.is_empty() { segment.text.trim_start() } else { &segment.text };
        self.segments.push(segment);
    }
}

/// A phrase or a sentence.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// Seconds from the start of the recording.
    pub start: f64,
    /// The same.
    pub end: f64,
    /// With the space before it, in languages that have spaces.
    pub text: String,
    /// As the model wrote them, timestamps included.
    pub tokens: Vec<u32>,
    /// Empty unless they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub words: Vec<Word>,
}

/// A word, with its times.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Word {
    /// Seconds from the start of the recording.
    pub start: f64,
    /// The same.
    pub end: f64,
    /// With its punctuation, and the space before it.
    pub text: String,
}

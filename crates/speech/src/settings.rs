//! How to transcribe.

/// Start from `TranscribeSettings::default()` and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TranscribeSettings {
    /// A code such as `de`. By default it is detected, in the first window with speech.
    pub language: Option<String>,
    /// Write English, whatever is spoken.
    pub translate: bool,
    /// Text that seems to come before the recording: names, or a style to follow.
    pub initial_prompt: Option<String>,
    /// Let each window see the text of those before it.
    pub condition_on_previous: bool,
    /// Try a window again, at rising temperatures, if its text repeats itself or is unlikely.
    pub fallback: bool,
    /// Time each word, in each segment's `words`.
    pub word_timestamps: bool,
    /// Cut a recording at its pauses, so that its parts can run at once. None then sees the text before it.
    pub split: bool,
}

impl Default for TranscribeSettings {
    fn default() -> Self {
        Self {
            language: None,
            translate: false,
            initial_prompt: None,
            condition_on_previous: true,
            fallback: true,
            word_timestamps: false,
            split: false,
        }
    }
}

//! Turns tokens into text as they arrive.

use std::mem;

use crate::tokenizer::Piece;
use crate::{Result, Tokenizer};

/// The text of one reply. It never shows half a character or any part of a stop string.
#[derive(Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    stop: Vec<String>,
    /// Whether the next word begins a text, and so has no space before it.
    opens_text: bool,
    /// The first bytes of a character whose last are still to come.
    unfinished: Vec<u8>,
    /// Text that may turn out to begin a stop string.
    held: String,
    /// The stop string that was met.
    stopped: Option<String>,
    /// Special tokens that are written out.
    shown: &'static [&'static str],
}

impl TextStream {
    /// A stream that continues `prompt`, and ends before the first of the `stop` strings to be completed.
    pub fn new(tokenizer: Tokenizer, prompt: &[u32], stop: &[String]) -> Self {
        // A prompt given as ids may end within a character, which then began at most three tokens earlier.
        let mut tail = Vec::new();
        for &token in &prompt[prompt.len().saturating_sub(3)..] {
            match tokenizer.piece(token, false) {
                Ok(Piece::Text(bytes)) => tail.extend(bytes),
                _ => tail.clear(),
            }
        }
        Self {
            tokenizer,
            stop: stop.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            opens_text: tail.is_empty(),
            unfinished: tail.split_off(finished_length(&tail)),
            held: String::new(),
            stopped: None,
            shown: &[],
        }
    }

    /// Writes out the special tokens that are spelt so.
    pub fn showing(self, shown: &'static [&'static str]) -> Self {
        Self { shown, ..self }
    }

    /// Takes the next token, and returns the text that is now safe to show.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if self.stopped() {
            return Ok(String::new());
        }
        match self.tokenizer.piece(token, self.opens_text)? {
            Piece::Text(bytes) => self.unfinished.extend(bytes),
            Piece::Special(spelling) if self.stop.contains(&spelling) => {
                let rest = self.finish();
                self.stopped = Some(spelling);
                return rest;
            }
            Piece::Special(spelling) if self.shown.contains(&&*spelling) => {
                self.unfinished.extend(spelling.bytes())
            }
            Piece::Special(_) => return Ok(String::new()),
        }
        self.opens_text = false;
        self.take_in(finished_length(&self.unfinished));
        let rest = self.held.split_off(self.safe_length());
        Ok(mem::replace(&mut self.held, rest))
    }

    /// Whether a stop string was met. Later tokens give no text.
    pub fn stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped.as_deref()
    }

    /// Returns what was still held back when the reply ended. Half a character becomes U+FFFD.
    pub fn finish(&mut self) -> Result<String> {
        self.take_in(self.unfinished.len());
        Ok(mem::take(&mut self.held))
    }

    /// Moves `length` bytes into `held` a character at a time, so that the stop string which wins does not
    /// depend on where tokens end.
    fn take_in(&mut self, length: usize) {
        let bytes: Vec<u8> = self.unfinished.drain(..length).collect();
        for character in String::from_utf8_lossy(&bytes).chars() {
            self.held.push(character);
            let before_stop = self.stop.iter().filter_map(|stop| self.held.strip_suffix(stop.as_str()));
            if let Some(length) = before_stop.map(str::len).min() {
                self.stopped = Some(self.held.split_off(length));
                self.unfinished.clear();
                return;
            }
        }
    }

    /// How much of `held` cannot belong to a stop string.
    fn safe_length(&self) -> usize {
        let may_stop = |&start: &usize| self.stop.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        if self.stopped() { None } else { starts.find(may_stop) }.unwrap_or(self.held.len())
    }
}

/// The length of `bytes` without a last character that more bytes could still complete.
fn finished_length(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_unfinished { tail.len() } else { 0 }
}

//! A completion's log-probabilities, which name tokens by their text and place them in the completion's.

use std::collections::VecDeque;

use portfire_chat::{TextModel, Update};
use portfire_sched::Sampled;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::openai::spell;

#[derive(Default, Serialize)]
pub struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Map<String, Value>>,
    /// In characters, from the prompt's start. The tokens of one character all have its offset.
    text_offset: Vec<usize>,
}

/// Tokens wait for their text, since a stop string may yet cut that short of where they begin.
pub struct Unsent {
    /// Both in characters.
    prompt: usize,
    sent: usize,
    tokens: VecDeque<(usize, Sampled)>,
}

impl Unsent {
    pub fn after(prompt: &str) -> Self {
        Self { prompt: prompt.chars().count(), sent: 0, tokens: VecDeque::new() }
    }

    /// What goes with `text`, which `updates` have added.
    pub fn send(&mut self, model: &TextModel, updates: &[Update], text: &str) -> Logprobs {
        self.tokens
            .extend(updates.iter().filter_map(|update| Some((update.offset, update.sampled.clone()?))));
        self.sent += text.chars().count();
        let (is_last, mut logprobs) =
            (updates.iter().any(|update| update.end.is_some()), Logprobs::default());
        while let Some((offset, sampled)) =
            self.tokens.pop_front_if(|(offset, _)| is_last || *offset <= self.sent)
        {
            logprobs.push(model, &sampled, self.prompt + offset.min(self.sent));
        }
        logprobs
    }
}

impl Logprobs {
    /// As the API has it, the sampled token is listed even if it is not among the most likely.
    fn push(&mut self, model: &TextModel, sampled: &Sampled, offset: usize) {
        let is_listed = sampled.most_likely.iter().any(|&(token, _)| token == sampled.token);
        let own = sampled.logprob.filter(|_| !is_listed).map(|logprob| (sampled.token, logprob));
        let mut best = Map::new();
        for (token, logprob) in sampled.most_likely.iter().copied().chain(own) {
            // SentencePiece has two tokens for each ASCII character, and padding has no text at all.
            let name = Some(name(model, token)).filter(|name| !name.is_empty() && !best.contains_key(name));
            let name = name.unwrap_or_else(|| format!("token_id:{token}"));
            if token == sampled.token {
                self.tokens.push(name.clone());
            }
            best.insert(name, logprob.into());
        }
        self.token_logprobs.push(sampled.logprob.map(f64::from));
        self.top_logprobs.push(best);
        self.text_offset.push(offset);
    }
}

/// OpenAI writes a token that holds part of a character as `bytes:\xe8\xaa`.
fn name(model: &TextModel, token: u32) -> String {
    String::from_utf8(spell(model, token)).unwrap_or_else(|error| {
        let escape = |&byte: &u8| match byte {
            b' '..=b'~' if byte != b'\\' => char::from(byte).to_string(),
            _ => format!("\\x{byte:02x}"),
        };
        format!("bytes:{}", error.as_bytes().iter().map(escape).collect::<String>())
    })
}

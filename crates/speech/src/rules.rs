//! A checkpoint's special tokens, and which tokens may follow which.

use std::collections::BTreeMap;

use portfire_cpu::peak_and_log_sum;
use portfire_formats::Checkpoint;
use portfire_text::Tokenizer;
use serde::Deserialize;

use crate::{Dimensions, Error, Result, TranscribeSettings};

const FILE: &str = "generation_config.json";

/// The keys are those of `generation_config.json`.
#[derive(Deserialize)]
pub(crate) struct Tokens {
    #[serde(rename = "decoder_start_token_id")]
    pub start: u32,
    /// Text comes before it, and the special tokens after.
    #[serde(rename = "eos_token_id")]
    pub end: u32,
    /// The token before it means no speech, and those after it are timestamps.
    #[serde(rename = "no_timestamps_token_id")]
    pub no_timestamps: u32,
    is_multilingual: Option<bool>,
    #[serde(default, rename = "lang_to_id")]
    languages: BTreeMap<String, u32>,
    #[serde(default, rename = "task_to_id")]
    tasks: BTreeMap<String, u32>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    max_initial_timestamp_index: Option<u32>,
    #[serde(default)]
    pub alignment_heads: Vec<[usize; 2]>,
}

pub struct Rules {
    pub(crate) tokens: Tokens,
    pub(crate) tokenizer: Tokenizer,
}

/// What a window's prompt is made of.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub earlier: Vec<u32>,
    /// `None` until it has been detected, and in a model of English alone.
    pub language: Option<u32>,
    /// `None` in a model of English alone.
    pub task: Option<u32>,
}

impl Prompt {
    pub fn lacks_language(&self) -> bool {
        self.task.is_some() && self.language.is_none()
    }
}

impl Rules {
    pub fn load(checkpoint: &Checkpoint, vocabulary: usize) -> Result<Self> {
        let advice = "copy it from the OpenAI checkpoint that this model was trained from";
        let tokens = checkpoint.companion::<Tokens>(FILE);
        let mut tokens = tokens.map_err(|error| Error::Model(format!("{error}\n  or {advice}")))?;
        if tokens.is_multilingual == Some(false) {
            tokens.languages.clear();
        }
        let suppressed =
            [&tokens.suppress_tokens, &tokens.begin_suppress_tokens].into_iter().flatten().flatten();
        let ids =
            suppressed.chain(tokens.languages.values()).chain(tokens.tasks.values()).chain([&tokens.start]);
        let is_in_order = tokens.end.saturating_add(2) < tokens.no_timestamps
            && (tokens.no_timestamps as usize) + 2 < vocabulary;
        if ids.max().is_some_and(|&id| id as usize >= vocabulary) || !is_in_order {
            return Err(Error::Model(format!(
                "the token ids in {FILE} do not fit a vocabulary of {vocabulary}"
            )));
        }
        let tokenizer = Tokenizer::load(checkpoint)?;
        let tokenizer =
            tokenizer.ok_or_else(|| Error::Model(format!("this model has no tokenizer.json\n  {advice}")))?;
        Ok(Self { tokens, tokenizer })
    }

    pub(crate) fn prompt(&self, settings: &TranscribeSettings, dimensions: Dimensions) -> Result<Prompt> {
        let refuse = |problem: String| Err(Error::Setting(problem));
        let text = settings.initial_prompt.as_deref().unwrap_or_default().trim();
        let earlier =
            if text.is_empty() { Vec::new() } else { self.tokenizer.encode_verbatim(&format!(" {text}"))? };
        let (count, most) = (earlier.len(), most_earlier(dimensions));
        if count > most {
            return refuse(format!("the initial prompt has {count} tokens, and this model takes {most}"));
        }
        if earlier.iter().any(|&token| token >= self.tokens.end) {
            return refuse("the initial prompt spells one of the model's special tokens".into());
        }
        if settings.word_timestamps && self.tokens.alignment_heads.is_empty() {
            return refuse(format!(
                "word timestamps need `alignment_heads`, which this model's {FILE} lacks"
            ));
        }
        let code = settings.language.as_deref().map(str::to_lowercase);
        if self.tokens.languages.is_empty() {
            if settings.translate || code.is_some_and(|code| code != "en") {
                return refuse("this model knows only English\n  use one without `.en` in its name".into());
            }
            return Ok(Prompt { earlier, language: None, task: None });
        }
        let language =
            code.as_ref().and_then(|code| self.tokens.languages.get(&format!("<|{code}|>")).copied());
        if let (Some(code), None) = (code, language) {
            let known: Vec<_> = self.tokens.languages.keys().map(|name| bare(name)).collect();
            return refuse(format!(
                "`{code}` is not the code of a language that this model knows: {}",
                known.join(" ")
            ));
        }
        let task = if settings.translate { "translate" } else { "transcribe" };
        match self.tokens.tasks.get(task) {
            Some(&task) => Ok(Prompt { earlier, language, task: Some(task) }),
            None => refuse(format!("this model's {FILE} has no token for `{task}`")),
        }
    }

    /// The code of the prompt's language.
    pub(crate) fn language(&self, prompt: &Prompt) -> Option<&str> {
        let named = self.tokens.languages.iter().find(|&(_, &id)| Some(id) == prompt.language);
        if prompt.task.is_none() { Some("en") } else { named.map(|(name, _)| bare(name)) }
    }

    pub(crate) fn likeliest_language(&self, logits: &[f32]) -> Option<u32> {
        self.tokens
            .languages
            .values()
            .copied()
            .max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]))
    }

    /// The text of `tokens`, without the special ones and the timestamps.
    pub(crate) fn text(&self, tokens: &[u32]) -> Result<String> {
        let text: Vec<u32> = tokens.iter().copied().filter(|&token| token < self.tokens.end).collect();
        Ok(self.tokenizer.decode(&text)?)
    }
}

impl Tokens {
    pub fn no_speech(&self) -> u32 {
        self.no_timestamps - 1
    }

    /// Goes before the earlier text in a prompt.
    pub fn earlier(&self) -> u32 {
        self.no_timestamps - 2
    }

    /// The time that a timestamp stands for, in rows of the encoder.
    pub fn time(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.no_timestamps + 1).map(|time| time as usize)
    }

    /// Sets to -∞ the logits of the tokens that may not follow `text`.
    pub fn forbid(&self, text: &[u32], logits: &mut [f32]) {
        const NEVER: f32 = f32::NEG_INFINITY;
        let at_start = self.begin_suppress_tokens.iter().filter(|_| text.is_empty());
        for &token in self.suppress_tokens.iter().chain(at_start).flatten().chain([&self.no_timestamps]) {
            logits[token as usize] = NEVER;
        }
        let (words, times) = logits.split_at_mut(self.no_timestamps as usize + 1);
        let is_time = |back: usize| text.len().checked_sub(back).map(|at| self.time(text[at]).is_some());
        // Timestamps come in pairs, one to end a segment and one to begin the next, and never go back.
        let has_just_ended = is_time(1) == Some(true) && is_time(2) == Some(false);
        if has_just_ended {
            words[..self.end as usize].fill(NEVER);
        } else if is_time(1) == Some(true) {
            times.fill(NEVER);
        }
        if let Some(latest) = text.iter().rev().find_map(|&token| self.time(token)) {
            times[..latest + usize::from(!has_just_ended)].fill(NEVER);
        }
        if let Some(latest) = self.max_initial_timestamp_index.filter(|_| text.is_empty()) {
            times.iter_mut().skip(latest as usize + 1).for_each(|logit| *logit = NEVER);
        }
        // A pause's probability is spread over many timestamps, so they count as one.
        if text.is_empty() || peak_and_log_sum(times).1 > peak_and_log_sum(words).0 {
            words.fill(NEVER);
        }
    }
}

/// The tokens of earlier text that a prompt has room for.
pub(crate) fn most_earlier(dimensions: Dimensions) -> usize {
    dimensions.context / 2 - 1
}

fn bare(name: &str) -> &str {
    name.trim_matches(['<', '|', '>'])
}

//! What a model's generation config forbids, penalises and forces.

use std::collections::BTreeSet;

use portfire_core::Shortlist;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Error;

/// Keys that would change the output and are not obeyed, each with the value at which it does nothing.
const UNSUPPORTED: [(&str, f64); 8] = [
    ("num_beam_groups", 1.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("force_words_ids", 0.0),
    ("forced_decoder_ids", 0.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EarlyStopping {
    /// Once the best beam, were it to end now, would not be among the best texts.
    #[default]
    Hopeless,
    /// Once there is a text for each beam.
    Enough,
    /// Once no beam could be among the best, however long it grew.
    Never,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

/// Lengths count the decoder's first token, as they do in `transformers`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub num_beams: Option<usize>,
    pub length_penalty: Option<f32>,
    pub max_length: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub min_length: usize,
    pub min_new_tokens: Option<usize>,
    pub do_sample: bool,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub decoder_start_token_id: Option<u32>,
    pub bos_token_id: Option<u32>,
    pub forced_bos_token_id: Option<u32>,
    early_stopping: Value,
    eos_token_id: Option<Ids>,
    forced_eos_token_id: Option<Ids>,
    repetition_penalty: Option<f32>,
    no_repeat_ngram_size: usize,
    bad_words_ids: Vec<Vec<u32>>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    renormalize_logits: bool,
}

impl GenerationConfig {
    /// `values` are those of `generation_config.json`, or else of `config.json`.
    pub fn new(mut values: Map<String, Value>) -> Result<Self, Error> {
        let error = |problem| Error::Model(format!("the generation config: {problem}"));
        values.retain(|_, value| !value.is_null());
        let is_on =
            |&&(key, off): &&(&str, f64)| values.get(key).is_some_and(|value| value.as_f64() != Some(off));
        if let Some((key, _)) = UNSUPPORTED.iter().find(is_on) {
            return Err(error(format!("`{key}` is not supported")));
        }
        Self::deserialize(values).map_err(|cause| error(cause.to_string()))
    }

    pub fn early_stopping(&self) -> EarlyStopping {
        match &self.early_stopping {
            Value::Bool(true) => EarlyStopping::Enough,
            other if *other == json!("never") => EarlyStopping::Never,
            _ => EarlyStopping::Hopeless,
        }
    }

    /// For texts that go on from `prompt` tokens, in a decoder of `context`.
    pub fn rules(&self, prompt: usize, context: usize) -> Rules {
        let ids = |ids: &Option<Ids>| match ids.clone() {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Many(ids)) => ids,
            None => Vec::new(),
        };
        let ends = ids(&self.eos_token_id);
        let is_end = |word: &&Vec<u32>| word.len() == 1 && ends.contains(&word[0]);
        let words = self.bad_words_ids.iter().filter(|word| !word.is_empty() && !is_end(word)).cloned();
        let stated = self.max_new_tokens.map(|new| new.saturating_add(prompt)).or(self.max_length);
        Rules {
            max_length: stated.unwrap_or(context).min(context),
            min_length: self.min_new_tokens.map_or(self.min_length, |new| new.saturating_add(prompt)),
            forced_first: self.forced_bos_token_id,
            forced_last: ids(&self.forced_eos_token_id).first().copied(),
            bad_words: words.chain(self.suppress_tokens.iter().map(|&token| vec![token])).collect(),
            bad_openings: self.begin_suppress_tokens.clone(),
            opening: prompt,
            ends,
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            no_repeat_ngram: self.no_repeat_ngram_size,
            renormalizes: self.renormalize_logits,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub ends: Vec<u32>,
    pub max_length: usize,
    pub min_length: usize,
    pub forced_first: Option<u32>,
    pub forced_last: Option<u32>,
    pub repetition_penalty: f32,
    pub no_repeat_ngram: usize,
    /// The last token of each may not follow the others.
    bad_words: Vec<Vec<u32>>,
    /// These may not be the first after the prompt, which has `opening` tokens.
    bad_openings: Vec<u32>,
    opening: usize,
    /// Whether what is left is made to add up to 1 again.
    renormalizes: bool,
}

/// What the rules say of the token after some others.
#[derive(Default)]
pub struct Verdict {
    pub forced: Option<u32>,
    /// Those that are forbidden, and then those that are penalised.
    pub apart: Vec<u32>,
    forbidden: usize,
}

impl Verdict {
    /// It has only this token's logit looked up.
    pub fn of(token: u32) -> Self {
        Self { apart: vec![token], ..Self::default() }
    }
}

impl Rules {
    /// Every token that they name.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let forced = self.forced_first.iter().chain(&self.forced_last);
        forced.chain(&self.ends).chain(self.bad_words.iter().flatten()).chain(&self.bad_openings).copied()
    }

    pub(crate) fn after(&self, tokens: &[u32]) -> Verdict {
        let length = tokens.len();
        let forced = self
            .forced_last
            .filter(|_| length + 1 == self.max_length)
            .or(self.forced_first.filter(|_| length == 1));
        let completes = |word: &[u32]| {
            word.split_last().filter(|(_, lead)| tokens.ends_with(lead)).map(|(last, _)| *last)
        };
        let mut forbidden = BTreeSet::from_iter(self.bad_words.iter().filter_map(|word| completes(word)));
        if self.no_repeat_ngram > 0 {
            forbidden.extend(tokens.windows(self.no_repeat_ngram).filter_map(completes));
        }
        forbidden.extend(self.ends.iter().filter(|_| length < self.min_length));
        let opening = self.opening + usize::from(self.opening == 1 && self.forced_first.is_some());
        forbidden.extend(self.bad_openings.iter().filter(|_| length == opening));
        let used = BTreeSet::from_iter(tokens.iter().copied().filter(|_| self.repetition_penalty != 1.0));
        let apart = forbidden.iter().chain(used.difference(&forbidden)).copied().collect();
        Verdict { forced, apart, forbidden: forbidden.len() }
    }

    /// The tokens that may come next, each with its logit less `offset`, as the rules leave that.
    pub(crate) fn allowed(
        &self,
        verdict: &Verdict,
        list: &Shortlist,
        offset: f32,
    ) -> impl Iterator<Item = (u32, f32)> {
        let penalised =
            verdict.apart.iter().zip(&list.apart).skip(verdict.forbidden).map(move |(&token, logit)| {
                let score = logit - offset;
                (
                    token,
                    if score < 0.0 {
                        score * self.repetition_penalty
                    } else {
                        score / self.repetition_penalty
                    },
                )
            });
        let total = if self.renormalizes {
            log_sum(list.log_sum - offset, penalised.clone().map(|own| own.1))
        } else {
            0.0
        };
        let others = list.best.iter().map(move |&(token, logit)| (token, logit - offset));
        let free = others.chain(penalised).map(move |(token, score)| (token, score - total));
        verdict.forced.map(|token| (token, 0.0)).into_iter().chain(free.filter(|_| verdict.forced.is_none()))
    }
}

/// `ln Σ exp`, of `first` and the `others`.
pub(crate) fn log_sum(first: f32, others: impl Iterator<Item = f32> + Clone) -> f32 {
    let peak = others.clone().fold(first, f32::max);
    peak + others.chain([first]).map(|value| (value - peak).exp()).sum::<f32>().ln()
}

//! A reply: as it grows, and when it is complete.

use std::fmt;
use std::time::{Duration, Instant};

use portfire_text::TextStream;
use serde::Serialize;

use crate::Result;
use crate::runner::Stepped;

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// A stop token or a stop string.
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
    /// The caller broke off.
    Cancelled,
}

/// The model's own log-probability of a token, before temperature.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LogProb {
    /// Its id.
    pub token: u32,
    /// The natural logarithm.
    pub logprob: f32,
}

/// A whole reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// Empty if the model has no tokenizer.
    pub text: String,
    /// Without the stop token.
    pub tokens: Vec<u32>,
    /// For each of `tokens`, the most likely ones at its position, if the settings asked for any.
    pub logprobs: Vec<Vec<LogProb>>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// What it took.
    pub stats: Stats,
}

/// Displays as `prefill: 507.3 tok/s, decode: 92.0 tok/s`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Tokens of the prompt that were in the cache already.
    pub reused: usize,
    /// Those that were not.
    pub prefilled: usize,
    /// Up to the first token drawn.
    pub prefill_time: Duration,
    /// Tokens drawn after the first.
    pub decoded: usize,
    /// From the first token to the last.
    pub decode_time: Duration,
    /// Where experts are offloaded, the share of those needed that were on the card, over the whole call. A long
    /// prompt, which needs them all, does not count.
    pub expert_hit_rate: Option<f64>,
}

impl Stats {
    /// 0 if nothing was timed.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prefilled, self.prefill_time)
    }

    /// 0 if at most one token was drawn.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.decoded, self.decode_time)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "prefill: {:.1} tok/s, decode: {:.1} tok/s",
            self.prefill_tokens_per_second(),
            self.decode_tokens_per_second()
        )?;
        self.expert_hit_rate.map_or(Ok(()), |rate| write!(f, ", expert hits: {:.1}%", 100.0 * rate))
    }
}

pub(crate) struct Reply {
    pub completion: Completion,
    pub is_finished: bool,
    stream: Option<TextStream>,
    max_tokens: usize,
    submitted: Instant,
    first_token: Option<Instant>,
}

impl Reply {
    pub fn new(stream: Option<TextStream>, prompt_tokens: usize, max_tokens: usize) -> Self {
        let completion = Completion {
            text: String::new(),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            finish_reason: FinishReason::Length,
            stats: Stats { prefilled: prompt_tokens, ..Stats::default() },
        };
        Self {
            completion,
            is_finished: max_tokens == 0,
            stream,
            max_tokens,
            submitted: Instant::now(),
            first_token: None,
        }
    }

    pub fn push(&mut self, Stepped { reused, drawn, .. }: Stepped, stop_tokens: &[u32]) -> Result<()> {
        let (drawn, stats) = (drawn?, &mut self.completion.stats);
        (stats.reused, stats.prefilled) = (reused, stats.reused + stats.prefilled - reused);
        self.note_time();
        if stop_tokens.contains(&drawn.token) {
            return self.finish(FinishReason::Stop);
        }
        self.completion.tokens.push(drawn.token);
        let best: Vec<_> =
            drawn.most_likely.into_iter().map(|(token, logprob)| LogProb { token, logprob }).collect();
        self.completion.logprobs.extend(Some(best).filter(|best| !best.is_empty()));
        if let Some(stream) = &mut self.stream {
            self.completion.text += &stream.push(drawn.token)?;
            if stream.stopped() {
                return self.finish(FinishReason::Stop);
            }
        }
        if self.completion.tokens.len() == self.max_tokens {
            self.finish(FinishReason::Length)
        } else {
            Ok(())
        }
    }

    /// Ends the reply at the text that has been handed over.
    pub fn cancel(&mut self) {
        (self.is_finished, self.completion.finish_reason) = (true, FinishReason::Cancelled);
    }

    fn finish(&mut self, reason: FinishReason) -> Result<()> {
        (self.is_finished, self.completion.finish_reason) = (true, reason);
        if let Some(stream) = &mut self.stream {
            self.completion.text += &stream.finish()?;
        }
        Ok(())
    }

    fn note_time(&mut self) {
        let (now, stats) = (Instant::now(), &mut self.completion.stats);
        match self.first_token {
            Some(first) => (stats.decoded, stats.decode_time) = (stats.decoded + 1, now - first),
            None => (self.first_token, stats.prefill_time) = (Some(now), now - self.submitted),
        }
    }
}

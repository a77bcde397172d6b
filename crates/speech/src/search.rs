//! One attempt at a window's text: greedy, by beams, or by the best of some samples.
//!
//! Beams that begin alike hold the same pages. Where two part within a page, one gets a copy of it.

use std::ops::Range;

use portfire_cpu::peak_and_log_sum;
use portfire_sched::{PAGE, SamplingParams, Span, Token};

use crate::rules::Tokens;

/// The pages for each beam: its own, one to part into, and one for the end of the prompt.
pub fn pages_for(context: usize) -> usize {
    context.div_ceil(PAGE) + 2
}

/// A finished text, without its end token.
#[derive(Clone, Default)]
pub struct Guess {
    pub tokens: Vec<u32>,
    pub mean_logprob: f32,
}

#[derive(Clone)]
struct Beam {
    /// The last is yet to run.
    tokens: Vec<u32>,
    logprob: f32,
    pages: Vec<u32>,
    fork: Option<u32>,
}

struct Choice {
    beam: usize,
    token: u32,
    logprob: f32,
}

pub struct Search {
    temperature: f32,
    width: usize,
    /// The pages that it may use. The prompt fills the first of them, and stays there for later attempts.
    pool: Range<u32>,
    prompt_length: usize,
    context: usize,
    beams: Vec<Beam>,
    /// The best first.
    finished: Vec<Guess>,
}

impl Search {
    /// Its first [`advance`](Self::advance) takes the logits that follow the prompt.
    pub fn new(
        temperature: f32,
        width: usize,
        pool: Range<u32>,
        prompt_length: usize,
        context: usize,
    ) -> Self {
        let pages = pool.clone().take(prompt_length.div_ceil(PAGE)).collect();
        let beams = vec![Beam { tokens: Vec::new(), logprob: 0.0, pages, fork: None }];
        Self { temperature, width, pool, prompt_length, context, beams, finished: Vec::new() }
    }

    pub fn spans(&self) -> Vec<Span> {
        let span = |beam: &Beam| Span {
            start: self.prompt_length + beam.tokens.len() - 1,
            tokens: vec![Token::Known(beam.tokens[beam.tokens.len() - 1])],
            pages: beam.pages.clone(),
            fork: beam.fork,
            ..Span::filler(0)
        };
        self.beams.iter().map(span).collect()
    }

    /// Takes a row of logits for each span. Gives the best text, once there is nothing better to find.
    pub fn advance(&mut self, tokens: &Tokens, logits: &mut [f32]) -> Option<Guess> {
        let is_beam_search = self.temperature == 0.0 && self.width > 1;
        let rows = logits.chunks_mut(logits.len() / self.beams.len());
        let choices = if is_beam_search { self.likeliest(tokens, rows) } else { self.sampled(tokens, rows) };
        let length = self.beams[0].tokens.len() + 1;
        let mut going_on = Vec::new();
        for (rank, choice) in choices.into_iter().enumerate() {
            if choice.token != tokens.end && self.prompt_length + length < self.context {
                going_on.push(choice);
            } else if rank < self.width {
                let mut text = self.beams[choice.beam].tokens.clone();
                text.extend(Some(choice.token).filter(|&token| token != tokens.end));
                self.finished.push(Guess { tokens: text, mean_logprob: choice.logprob / length as f32 });
            }
        }
        going_on.truncate(self.width);
        self.finished.sort_by(|a, b| b.mean_logprob.total_cmp(&a.mean_logprob));
        // As in `transformers`: the best beam, were it to end now, would not be among the best texts.
        let is_hopeless = |best: &Choice| {
            self.finished
                .get(self.width - 1)
                .is_some_and(|worst| best.logprob / length as f32 <= worst.mean_logprob)
        };
        if going_on.first().is_none_or(is_hopeless) {
            return Some(self.finished.first().cloned().unwrap_or_default());
        }
        self.extend(going_on);
        None
    }

    /// Twice the width, so that enough go on however many end. The best first.
    fn likeliest<'a>(&self, tokens: &Tokens, rows: impl Iterator<Item = &'a mut [f32]>) -> Vec<Choice> {
        let (mut best, mut worst) = (Vec::<Choice>::new(), f32::NEG_INFINITY);
        for (index, (beam, row)) in self.beams.iter().zip(rows).enumerate() {
            let offset = beam.logprob - peak_and_log_sum(row).1;
            tokens.forbid(&beam.tokens, row);
            for (token, logit) in (0..).zip(&*row) {
                let logprob = logit + offset;
                if logprob > worst {
                    best.insert(
                        best.partition_point(|other| other.logprob >= logprob),
                        Choice { beam: index, token, logprob },
                    );
                    best.truncate(2 * self.width);
                    worst = best.get(2 * self.width - 1).map_or(worst, |last| last.logprob);
                }
            }
        }
        best
    }

    /// A token for each sample.
    fn sampled<'a>(&self, tokens: &Tokens, rows: impl Iterator<Item = &'a mut [f32]>) -> Vec<Choice> {
        let mut choices = Vec::new();
        for (index, (beam, row)) in self.beams.iter().zip(rows).enumerate() {
            tokens.forbid(&beam.tokens, row);
            let total = peak_and_log_sum(row).1;
            for _ in 0..if beam.tokens.is_empty() { self.width } else { 1 } {
                // Fixed seeds, so that a recording always gives the same text.
                let seed = u64::from(self.temperature.to_bits()) << 32 | choices.len() as u64;
                let sampling =
                    SamplingParams { temperature: self.temperature, seed, ..SamplingParams::GREEDY };
                let token = sampling.sample(row, beam.tokens.len()).unwrap_or(tokens.end);
                choices.push(Choice {
                    beam: index,
                    token,
                    logprob: beam.logprob + row[token as usize] - total,
                });
            }
        }
        choices
    }

    fn extend(&mut self, choices: Vec<Choice>) {
        let prompt_pages = self.prompt_length.div_ceil(PAGE);
        let is_free = |page: &u32| !self.beams.iter().any(|beam| beam.pages.contains(page));
        let mut free = self.pool.clone().skip(prompt_pages).filter(is_free);
        let mut take_page = || free.next().expect("the pool has room for every beam");
        let mut has_heir = vec![false; self.beams.len()];
        let child = |Choice { beam: parent, token, logprob }| {
            let mut beam = Beam { logprob, fork: None, ..self.beams[parent].clone() };
            if (self.prompt_length + beam.tokens.len()).is_multiple_of(PAGE) {
                beam.pages.push(take_page());
            } else if std::mem::replace(&mut has_heir[parent], true) {
                beam.fork = beam.pages.pop();
                beam.pages.push(take_page());
            }
            beam.tokens.push(token);
            beam
        };
        self.beams = choices.into_iter().map(child).collect();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

        /// Plays the cache's part, with a token in the place of each key.
        #[test]
        fn each_beam_reads_back_its_own_tokens(prompt in 1..70usize, parents in prop::collection::vec(prop::array::uniform4(0..4usize), 57)) {
            let pool = 7..7 + 4 * pages_for(128) as u32;
            let mut cache = vec![0; pool.end as usize * PAGE];
            let (mut search, mut fresh) = (Search::new(0.0, 4, pool, prompt, 128), 1..);
            for parents in parents {
                let choice = |parent| Choice { beam: parent % search.beams.len(), token: fresh.next().unwrap(), logprob: 0.0 };
                let choices = parents.map(choice).into();
                search.extend(choices);
                let spans = search.spans();
                for (span, from) in spans.iter().filter_map(|span| Some((span, span.fork? as usize * PAGE))) {
                    cache.copy_within(from..from + PAGE, span.slot(span.start) / PAGE * PAGE);
                }
                for (span, beam) in spans.iter().zip(&search.beams) {
                    cache[span.slot(span.start)] = *beam.tokens.last().unwrap();
                }
                for (span, beam) in spans.iter().zip(&search.beams) {
                    let held: Vec<u32> = (0..span.end()).map(|position| cache[span.slot(position)]).collect();
                    prop_assert_eq!(held, [&vec![0; prompt][..], &beam.tokens].concat());
                }
            }
        }
    }
}

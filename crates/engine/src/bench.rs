//! Timing the engine that generates: every decoded token is drawn and fed back.

use std::time::Instant;

use portfire_devices::Card;

use crate::{Completion, Engine, Error, Result, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Prefill,
    Decode,
}

/// `tokens` new tokens for each of `batch` sequences that already hold `depth`.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub test: Test,
    pub tokens: usize,
    pub depth: usize,
    pub batch: usize,
}

impl Work {
    /// The context that it needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.tokens).saturating_add(1)
    }
}

/// Tokens per second in each of `repeats` runs, after one to warm up. The runs must all give the same tokens.
pub fn time(engine: &mut Engine, work: Work, repeats: usize) -> Result<Vec<f64>> {
    let (fresh, max_tokens) = if work.test == Test::Prefill { (work.tokens, 1) } else { (1, work.tokens) };
    let prompts: Vec<Vec<u32>> = (0..work.batch).map(|sequence| prompt(engine, sequence, work.depth + fresh)).collect();
    let settings = |max_tokens| Settings { max_tokens: Some(max_tokens), ignore_eos: true, ..Settings::greedy() };

    let mut first: Option<Vec<Vec<u32>>> = None;
    let mut rates = Vec::new();
    engine.runner.scheduler.forget_prefixes();
    for _ in 0..=repeats {
        // Leaves the cache holding each sequence's first `depth` tokens, and none of those to be timed.
        if work.depth == 0 {
            engine.runner.scheduler.forget_prefixes();
        } else {
            engine.generate_all(&prompts.iter().map(|prompt| &prompt[..work.depth]).collect::<Vec<_>>(), &settings(1))?;
        }
        let start = Instant::now();
        let completions = engine.generate_all(&prompts, &settings(max_tokens))?;
        rates.push((work.tokens * work.batch) as f64 / start.elapsed().as_secs_f64());

        let is_whole = |reply: &Completion| reply.stats.prefilled == fresh && reply.tokens.len() == max_tokens;
        if !completions.iter().all(is_whole) {
            return Err(Error::Input(format!("the engine's context is too short for {work:?}")));
        }
        let tokens: Vec<Vec<u32>> = completions.into_iter().map(|reply| reply.tokens).collect();
        // The warm-up fills the cache by other kernels than later runs do, so it may round otherwise.
        if rates.len() > 1 && *first.get_or_insert_with(|| tokens.clone()) != tokens {
            return Err(Error::Device(format!("two runs of {work:?} gave different tokens")));
        }
    }
    Ok(rates.split_off(1))
}

/// Arbitrary tokens, of which the first differs between sequences so that none can reuse another's.
fn prompt(engine: &Engine, sequence: usize, length: usize) -> Vec<u32> {
    (0..length).map(|position| ((sequence + 1 + position * 7919) % engine.vocabulary) as u32).collect()
}

pub fn card(engine: &Engine) -> &Card {
    &engine.card
}

/// The bytes of the weights and the cache.
pub fn planned_bytes(engine: &Engine) -> u64 {
    engine.planned_bytes
}

//! Timing the engine that generates: every decoded token is sampled and fed back.

use std::time::Instant;

use portfire_devices::{Backend, Card};
use portfire_nn::ExpertCounts;
use portfire_sched::{HostSampler, Request};

use crate::runner::Runner;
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

/// Tokens per second in each of `repeats` runs, after one to warm up, and the offloaded experts that they needed.
/// The runs must all give the same tokens, unless the CPU computes whichever experts the card happens to lack.
pub fn time(engine: &Engine, work: Work, repeats: usize) -> Result<(Vec<f64>, ExpertCounts)> {
    let (fresh, max_tokens) = if work.test == Test::Prefill { (work.tokens, 1) } else { (1, work.tokens) };
    let prompts: Vec<Vec<u32>> =
        (0..work.batch).map(|sequence| prompt(engine, sequence, work.depth + fresh)).collect();
    let settings =
        |max_tokens| Settings { max_tokens: Some(max_tokens), ignore_eos: true, ..Settings::greedy() };

    let mut first: Option<Vec<Vec<u32>>> = None;
    let (mut rates, mut experts) = (Vec::new(), ExpertCounts::default());
    let is_repeatable = engine.with_runner(|runner| {
        runner.executor.expect_repeats();
        runner.scheduler.cut_prefixes(0);
        Ok(!runner.executor.parts().cache.device_map.computes_misses())
    })?;
    let expert_counts = || engine.with_runner(|runner| runner.expert_counts());
    for _ in 0..=repeats {
        // Leaves the cache holding each sequence's first `depth` tokens, and none of those to be timed.
        engine.with_runner(move |runner| {
            runner.scheduler.cut_prefixes(work.depth);
            Ok(())
        })?;
        if work.depth > 0 {
            engine.generate_all(
                &prompts.iter().map(|prompt| &prompt[..work.depth]).collect::<Vec<_>>(),
                &settings(1),
            )?;
        }
        let (experts_before, start) = (expert_counts()?, Instant::now());
        let completions = engine.generate_all(&prompts, &settings(max_tokens))?;
        rates.push((work.tokens * work.batch) as f64 / start.elapsed().as_secs_f64());

        let is_whole =
            |reply: &Completion| reply.stats.prefilled == fresh && reply.tokens.len() == max_tokens;
        if !completions.iter().all(is_whole) {
            return Err(Error::Input(format!("the engine's context is too short for {work:?}")));
        }
        let tokens: Vec<Vec<u32>> = completions.into_iter().map(|reply| reply.tokens).collect();
        // The warm-up fills the cache by other kernels than later runs do, so it may round otherwise.
        if rates.len() == 1 {
            continue;
        }
        experts = experts + (expert_counts()? - experts_before);
        if is_repeatable && *first.get_or_insert_with(|| tokens.clone()) != tokens {
            return Err(Error::Device(format!("two runs of {work:?} gave different tokens")));
        }
    }
    Ok((rates.split_off(1), experts))
}

/// Arbitrary tokens, of which the first differs between sequences so that none can reuse another's.
fn prompt(engine: &Engine, sequence: usize, length: usize) -> Vec<u32> {
    (0..length)
        .map(|position| ((sequence + 1 + position * 7919) % engine.facts.text.vocabulary) as u32)
        .collect()
}

pub fn cards(engine: &Engine) -> &[Card] {
    &engine.facts.cards
}

/// A card's rounding of activations moves the log-probabilities of quantised weights by up to about 0.35. A fault
/// moves them by several units.
pub const AGREEMENT: f64 = 0.5;

/// For each of some positions, the most likely tokens with their log-probabilities, best first.
pub type LogProbs = Vec<Vec<(u32, f32)>>;

/// The largest, among the tokens that `reference` ranks first.
pub fn difference(ours: &LogProbs, reference: &LogProbs) -> f64 {
    const COMPARED: usize = 10;
    let mut worst = 0f32;
    for (ours, theirs) in ours.iter().zip(reference) {
        for (token, want) in theirs.iter().take(COMPARED) {
            let got = ours.iter().find(|(ours, _)| ours == token).map_or(f32::MIN, |&(_, logprob)| logprob);
            worst = worst.max((got - want).abs());
        }
    }
    worst.into()
}

/// The context that [`probe`] needs.
pub const PROBE_CONTEXT: usize = 42;

/// The log-probabilities of the most likely tokens after a fixed prompt, and after one token more: a
/// prefill step and a decode step, to compare with another device's. The CPU is the reference, so its rounding,
/// which a deep model amplifies, must not count against the others.
pub fn probe(engine: &Engine) -> Result<LogProbs> {
    probe_at(engine, vec![PROBE_CONTEXT - 2, PROBE_CONTEXT - 1])
}

/// The same after each of these lengths of the prompt.
pub(crate) fn probe_at(engine: &Engine, lengths: Vec<usize>) -> Result<LogProbs> {
    let prompt = prompt(engine, 0, lengths.iter().copied().max().unwrap_or(0));
    if prompt.len() >= engine.context() {
        return Err(Error::Input(format!("a context of {} tokens is too short to check", engine.context())));
    }
    engine.with_runner(move |runner| {
        let mut positions = Ok(Vec::new());
        portfire_nn::with_fine_rounding(&mut || {
            positions = lengths.iter().map(|&length| most_likely(runner, &prompt[..length])).collect();
        });
        positions
    })
}

fn most_likely(runner: &mut Runner, prompt: &[u32]) -> Result<Vec<(u32, f32)>> {
    let id = runner
        .submit(Request::greedy(prompt, 1), HostSampler { logprobs: Some(1000), ..HostSampler::default() });
    let sampled = loop {
        if let Some(stepped) = runner.step()?.pop() {
            break stepped.sampled;
        }
    };
    runner.finish(id);
    Ok(sampled?.most_likely.into_iter().map(|(token, logprob)| (token, logprob.max(f32::MIN))).collect())
}

/// The least that a decode step reads, on average over `work`: the weights once, and each sequence's cache.
pub fn step_bytes(engine: &Engine, work: Work) -> Result<f64> {
    let length = work.depth + work.tokens / 2;
    let cache = engine.with_runner(move |runner| Ok(runner.executor.parts().cache.bytes_read(length)))?;
    Ok((engine.facts.step_weights + work.batch * cache) as f64)
}

/// On a card, what the allocator holds of it. On the CPU, the process's largest resident size, under Linux.
pub fn peak_memory(engine: &Engine) -> Option<u64> {
    let cards = engine.facts.cards.clone();
    let measure = move |runner: &mut Runner| {
        let stages = &runner.executor.parts().cache.device_map.stages;
        Ok(cards.iter().zip(stages).map(|(card, stage)| peak_memory_of(card, &stage.placement)).sum())
    };
    engine.with_runner(measure).ok()?
}

pub(crate) fn peak_memory_of(card: &Card, placement: &portfire_nn::Placement) -> Option<u64> {
    if card.backend != Backend::Cpu {
        return placement.device.memory_pool_usage().map(|usage| usage.bytes_reserved);
    }
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    kibibytes.trim().parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}

/// Bytes read plus bytes written in a second, by a copy that is too large for any cache.
pub fn bandwidth(engine: &Engine) -> Result<Option<f64>> {
    let size = (engine.facts.spare / 4).min(1 << 30) as usize;
    if size < 128 << 20 || engine.facts.cards.len() > 1 {
        return Ok(None);
    }
    #[cfg(feature = "gpu")]
    if engine.facts.cards[0].backend != Backend::Cpu {
        use portfire_nn::{Kernels, Placement, copy_bandwidth};
        return engine.with_runner(move |runner| {
            let fused = Placement::new(runner.executor.parts().placement.device.clone(), Kernels::Fused);
            fused.gpu().map(|gpu| copy_bandwidth(gpu, size)).transpose().map_err(crate::error::device_failure)
        });
    }
    Ok(Some(host_bandwidth(size.min(512 << 20))))
}

fn host_bandwidth(size: usize) -> f64 {
    let (from, mut to) = (vec![1u8; size], vec![2u8; size]);
    let share = size.div_ceil(std::thread::available_parallelism().map_or(1, usize::from));
    let mut copy = || {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for (from, to) in from.chunks(share).zip(to.chunks_mut(share)) {
                scope.spawn(|| to.copy_from_slice(from));
            }
        });
        2.0 * size as f64 / start.elapsed().as_secs_f64()
    };
    (0..4).map(|_| copy()).fold(0.0, f64::max)
}

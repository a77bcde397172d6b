//! What a step that checks four guesses costs, in plain steps, with all that the host does for it.
//!
//!     cargo bench --bench guesses -- MODEL DEVICE

use std::time::Instant;

use portfire::{Draft, Drafter, Drafting, Engine, Options, Result, Settings, Speculate};

const GUESSES: usize = 4;
const TOKENS: usize = 200;
const RUNS: usize = 5;

/// Its guesses are almost never right, and then each step gives one token.
struct Counting;

impl Drafter for Counting {
    fn draft(&mut self, batch: &mut Drafting, most: usize) -> Result<Vec<Draft>> {
        Ok(batch.sequences().map(|_| Draft { tokens: (100..).take(most).collect(), evidence: 0 }).collect())
    }
}

/// The median over runs, after one to warm up.
fn step_seconds(model: &str, device: &str, guesses: usize) -> anyhow::Result<f64> {
    let (mut options, mut settings) = (Options::default(), Settings::greedy());
    (options.device, options.context) = (device.parse()?, Some(2 * TOKENS));
    options.speculate = if guesses > 0 { Speculate::Always(guesses) } else { Speculate::Off };
    (settings.max_tokens, settings.ignore_eos) = (Some(TOKENS), true);
    let engine = Engine::load(model, &options)?;
    if guesses > 0 {
        engine.add_drafter(Counting)?;
    }
    let mut runs = Vec::new();
    for _ in 0..=RUNS {
        let start = Instant::now();
        let reply = engine.generate(&[1], &settings)?;
        let counts = reply.stats.speculation;
        runs.push(start.elapsed().as_secs_f64() / (TOKENS - counts.accepted as usize) as f64);
        let is_whole = reply.tokens.len() == TOKENS && counts.proposed as usize >= guesses * TOKENS * 9 / 10;
        anyhow::ensure!(is_whole, "{} tokens came with {} guesses", reply.tokens.len(), counts.proposed);
    }
    runs[1..].sort_by(f64::total_cmp);
    Ok(runs[1 + RUNS / 2])
}

fn main() -> anyhow::Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let [model, device] = &arguments[..] else { anyhow::bail!("give a model and a device") };
    let (plain, checking) = (step_seconds(model, device, 0)?, step_seconds(model, device, GUESSES)?);
    println!(
        "a plain step {:.3} ms, with {GUESSES} guesses {:.3} ms: {:.2}",
        1e3 * plain,
        1e3 * checking,
        checking / plain
    );
    Ok(())
}

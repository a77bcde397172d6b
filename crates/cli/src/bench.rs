//! `portfire bench`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use portfire_engine::bench::{self, Test, Work};
use portfire_engine::{DeviceChoice, Engine, Options, Quant};
use serde_json::json;

#[derive(Args)]
pub struct Arguments {
    /// A hub name, name:file.gguf, name:Q4_K_M, a folder or a .gguf file
    #[arg(short, long)]
    model: String,
    /// auto, cpu, cuda[:N], hip[:N] or vulkan[:N]
    #[arg(long, alias = "device", default_value = "auto")]
    devices: DeviceChoice,
    /// Quantise while loading: q8_0 or q4_0
    #[arg(long, value_name = "TYPE")]
    quant: Option<Quant>,
    /// Tokens in the prompt; 0 skips the test
    #[arg(long, default_value = "512")]
    prefill: usize,
    /// Tokens to generate; 0 skips the test
    #[arg(long, default_value = "128")]
    decode: usize,
    /// Tokens already in the cache
    #[arg(long, default_value = "0")]
    depth: usize,
    /// Sequences decoded at once
    #[arg(long, default_value = "1")]
    batch: usize,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { depth, batch, .. } = arguments;
    let works = [
        Work { test: Test::Prefill, tokens: arguments.prefill, depth, batch: 1 },
        Work { test: Test::Decode, tokens: arguments.decode, depth, batch },
    ];
    let mut options = Options::default();
    (options.device, options.quant, options.sequences) = (arguments.devices, arguments.quant, batch);
    options.context = works.iter().map(Work::context).max();
    let mut engine = Engine::load(&arguments.model, &options)?;
    let mut rows = Vec::new();
    for work in works.into_iter().filter(|work| work.tokens > 0) {
        let mut rates = bench::time(&mut engine, work, 5)?;
        rates.sort_by(f64::total_cmp);
        let (test, rate) = (format!("{:?}", work.test).to_lowercase(), rates[rates.len() / 2]);
        if !arguments.json {
            writeln!(io::stdout(), "{}: {test} of {} tokens: {rate:.1} tok/s", engine.device(), work.tokens)?;
        }
        rows.push(json!({"engine": "portfire", "device": engine.device(), "model": arguments.model, "test": test,
            "tokens": work.tokens, "batch": work.batch, "tokens_per_second": rate}));
    }
    if arguments.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&rows)?)?;
    }
    Ok(())
}

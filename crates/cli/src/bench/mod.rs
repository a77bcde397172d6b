//! `portfire bench`: each model on each device, in one table.

mod worker;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use portfire_engine::bench::{AGREEMENT, difference};
use portfire_engine::speech::bench::is_speech;
use portfire_engine::{DeviceChoice, Quant, fetch, progress};
use portfire_formats::synthetic;
use portfire_report::{self as report, Row, peer};

use crate::flags::{KernelsFlag, MemoryFlags, parse_size};
use crate::{save, signals};
use worker::Job;
pub use worker::serve as work;

/// The CPU's threads wait for each other, so one that must share its core holds up all.
const BUSY_CORES: f32 = 0.5;

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(["model", "synthetic", "merge"]).required(true).multiple(true))]
pub struct Arguments {
    /// A hub name, name:file.gguf, name:Q4_K_M, a folder or a .gguf file; may be repeated
    #[arg(short, long)]
    model: Vec<String>,
    /// A full-size model with random weights, such as llama-2-7b:q4_0; written to the temporary folder; may be repeated
    #[arg(long, value_name = "SHAPE:TYPE")]
    synthetic: Vec<String>,
    /// Add results that were saved with --json, here or on other machines
    #[arg(long, value_name = "FILE", num_args = 1..)]
    merge: Vec<PathBuf>,
    /// A list of auto, cpu, cuda[:N], hip[:N] and vulkan[:N]; hip:0+hip:1 splits the model over two
    #[arg(long, alias = "device", value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    devices: Vec<DeviceChoice>,
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',', default_value = "fused")]
    kernels: Vec<KernelsFlag>,
    /// Quantise while loading: q8_0 or q4_0
    #[arg(long, value_name = "TYPE", conflicts_with = "peer")]
    quant: Option<Quant>,
    /// The most to take of each GPU, such as 6GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    gpu_memory: Option<u64>,
    /// Tokens in the prompt, or for speech one window; 0 skips the test
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "512")]
    prefill: Vec<usize>,
    /// Tokens to generate; 0 skips the test
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "128")]
    decode: Vec<usize>,
    /// Tokens already in the cache
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Sequences decoded at once
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
    batch: Vec<u16>,
    /// Timed runs of each test, after one to warm up
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Write the synthetic models to this folder, as SHAPE-TYPE.gguf, and leave them there
    #[arg(long, value_name = "FOLDER", requires = "synthetic")]
    keep: Option<PathBuf>,
    /// Do not run the model on the CPU to compare its logits
    #[arg(long)]
    no_check: bool,
    /// Also time llama.cpp, with this llama-bench, on the same GGUF file
    #[arg(long, value_name = "LLAMA_BENCH")]
    peer: Option<PathBuf>,
    /// Print a JSON list in place of the Markdown table
    #[arg(long)]
    json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    memory: MemoryFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut lists = arguments.merge.iter().map(report::read).collect::<Result<Vec<_>, _>>()?;
    let mut failures = Vec::new();
    let scratch = (!arguments.synthetic.is_empty()).then(tempfile::tempdir);
    let scratch = scratch.transpose().context("cannot make a temporary folder")?;
    let to_remove = scratch.as_ref().map(|folder| folder.path().to_owned());
    signals::remove_drafts_on_exit(move || drop(to_remove.as_ref().map(std::fs::remove_dir_all)))?;
    if !arguments.model.is_empty() || scratch.is_some() {
        warn_if_busy();
    }
    for model in &arguments.model {
        let measured = measure(&arguments, model, &label(&arguments, model), &mut failures);
        lists.extend(measured.map_err(|error| failures.push(format!("{error:#}"))));
    }
    for (spec, folder) in arguments.synthetic.iter().zip(scratch.iter().cycle()) {
        let path = folder.path().join("model.gguf");
        let kept = arguments.keep.as_ref().map(|own| own.join(spec.replace(':', "-") + ".gguf"));
        let file = kept.as_ref().unwrap_or(&path);
        let measured = write_synthetic(spec, file)
            .and_then(|()| measure(&arguments, &file.to_string_lossy(), spec, &mut failures));
        lists.extend(measured.map_err(|error| failures.push(format!("{error:#}"))));
        std::fs::remove_file(&path).ok();
    }

    let rows = report::merge(lists);
    if !rows.is_empty() {
        write!(
            io::stdout(),
            "{}",
            if arguments.json { report::json(&rows) } else { report::markdown(&rows) }
        )?;
        if let Some(path) = &arguments.plot {
            save::begin(path)?(&report::svg(&rows))?;
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n  "));
    Ok(())
}

fn write_synthetic(spec: &str, path: &Path) -> Result<()> {
    let task = progress::begin("writing");
    synthetic::write(spec, portfire_models::SHAPES, path, |done, size| task.advance(done, size))?;
    Ok(())
}

/// A file's own name, unless another of the models has the same.
fn label(arguments: &Arguments, model: &str) -> String {
    let own = Path::new(model).file_name().filter(|_| Path::new(model).exists());
    let is_shared = arguments.model.iter().any(|other| other != model && Path::new(other).file_name() == own);
    let name = own.filter(|_| !is_shared).map_or(model.into(), |name| name.to_string_lossy());
    arguments.quant.map_or(name.to_string(), |quant| format!("{name} as {quant:?}"))
}

fn warn_if_busy() {
    let cores = portfire_devices::busy_cores();
    if cores >= BUSY_CORES {
        log::warn!("other programs keep {cores:.1} cores busy, so these figures may be low");
    }
}

/// What fails on one device goes to `failures`, so that the others' results are not lost.
fn measure(arguments: &Arguments, model: &str, label: &str, failures: &mut Vec<String>) -> Result<Vec<Row>> {
    // Here, so that a download or a fault in the files happens once.
    let checkpoint = fetch::any(model)?;
    let (gguf, is_speech) = (checkpoint.gguf_path().map(Path::to_owned), is_speech(&checkpoint));
    ensure!(!is_speech || arguments.depth == [0], "--depth does not apply to a speech model");
    ensure!(arguments.peer.is_none() || gguf.is_some(), "--peer needs a GGUF file, which {model} is not");
    let job = Job {
        model: model.into(),
        device: "cpu".into(),
        is_plain: false,
        quant: arguments.quant.map(|quant| format!("{quant:?}")),
        gpu_memory: arguments.gpu_memory,
        memory: arguments.memory.clone(),
        rows: planned_rows(arguments, label),
        is_speech,
    };
    ensure!(!job.rows.is_empty(), "--prefill and --decode are both 0, so there is nothing to time");

    let (mut rows, mut timed, mut reference) = (Vec::<Row>::new(), Vec::new(), None);
    for (device, &kernels) in
        arguments.devices.iter().flat_map(|device| arguments.kernels.iter().map(move |k| (device, k)))
    {
        // `auto` may have turned out to be this device.
        if timed.contains(&(device.to_string(), kernels)) {
            continue;
        }
        let own = Job { device: device.to_string(), is_plain: kernels == KernelsFlag::Plain, ..job.clone() };
        let mut results = match own.run() {
            Ok(results) => results,
            Err(error) => {
                failures.push(format!("{device}: {error:#}"));
                continue;
            }
        };
        timed.push((results.rows[0].device.clone(), kernels));
        if results.rows[0].device == "cpu" && kernels == KernelsFlag::Fused {
            reference = Some(Some(results.clone()));
        } else if !arguments.no_check
            && let Some(cpu) = reference.get_or_insert_with(|| on_cpu(&job))
        {
            let difference = difference(&results.logprobs, &cpu.logprobs);
            for row in &mut results.rows {
                (row.logit_difference, row.agrees_with_cpu) =
                    (Some(difference), Some(difference <= AGREEMENT));
            }
            if difference > AGREEMENT {
                failures.push(format!(
                    "{device}: the log-probabilities differ from the CPU's by {difference:.2}"
                ));
            }
        }
        if let (Some(llama_bench), Some(gguf)) = (&arguments.peer, &gguf)
            && kernels == arguments.kernels[0]
        {
            // llama-bench has no batches.
            for row in results.rows.iter().filter(|row| row.batch == 1 && !row.simulated) {
                match peer::run(llama_bench, gguf, row) {
                    Ok(row) => rows.push(row),
                    Err(error) => failures.push(format!("{device}: {error}")),
                }
            }
        }
        rows.append(&mut results.rows);
    }
    failures.dedup();
    Ok(rows)
}

fn on_cpu(job: &Job) -> Option<worker::Results> {
    let results = Job { rows: Vec::new(), ..job.clone() }.run();
    results
        .inspect_err(|error| {
            log::warn!("the logits go unchecked, since the CPU cannot run the model: {error:#}")
        })
        .ok()
}

/// A row for each test, yet to be timed.
fn planned_rows(arguments: &Arguments, model: &str) -> Vec<Row> {
    let prefills = arguments.prefill.iter().map(|&tokens| (report::Test::Prefill, tokens, 1));
    let batches = |&tokens| {
        arguments.batch.iter().map(move |&batch| (report::Test::Decode, tokens, usize::from(batch)))
    };
    let tests =
        prefills.chain(arguments.decode.iter().flat_map(batches)).filter(|&(_, tokens, _)| tokens > 0);
    let runs = arguments.runs.into();
    let depths = |(test, tokens, batch)| {
        arguments.depth.iter().map(move |&depth| Row {
            model: model.into(),
            test,
            tokens,
            depth,
            batch,
            runs,
            ..Row::default()
        })
    };
    tests.flat_map(depths).collect()
}

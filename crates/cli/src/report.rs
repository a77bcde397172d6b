//! `portfire report`. Each part runs in a process of its own, so that one which crashes is reported too.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use portfire_engine::{DeviceChoice, device};
use portfire_report::{Part, Report};

use crate::{restart, save, signals};

#[derive(Args)]
pub struct Arguments {
    /// auto, cpu, cuda[:N], hip[:N] or vulkan[:N]
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Replaced if it exists
    #[arg(short, long, value_name = "FILE", default_value = "portfire-report.json")]
    output: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    signals::remove_drafts_on_exit(|| ())?;
    let finish = save::begin(&arguments.output)?;
    let name = arguments.device.to_string();
    let part = |words: &str| -> Result<Part> {
        log::info!("running {words}");
        let output = restart::command()?.args(words.split(' ')).args(["--device", &name]).output();
        Ok(Part::of(words, &output.context("cannot start a process")?))
    };
    let card = device::choose(&arguments.device).ok().and_then(|cards| cards.into_iter().next());
    let bench = match card {
        Some(card) if !card.has_real_speed() => {
            "smollm2-135m:q4_0 --prefill 0 --decode 1 --runs 1 --no-check"
        }
        Some(card) if card.backend != portfire_devices::Backend::Cpu => "llama-3.2-1b:q4_0 --runs 3",
        _ => "smollm2-135m:q4_0 --runs 3",
    };
    let report =
        Report::new(part("doctor")?, part("selftest")?, part(&format!("bench --json --synthetic {bench}"))?);
    finish(&report.json())?;
    for part in report.parts.iter().filter(|part| part.failure.is_some()) {
        log::warn!("`{}` failed: the report says how", part.command);
    }
    log::info!("wrote {}", arguments.output.display());
    Ok(())
}

//! `portfire doctor`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use portfire_devices::Survey;

#[derive(Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let survey = Survey::take();
    let report = if arguments.json { serde_json::to_string_pretty(&survey)? } else { survey.to_string() };
    Ok(writeln!(io::stdout(), "{}", report.trim_end())?)
}

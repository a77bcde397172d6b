//! `portfire compare`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use portfire_engine::compare::{Difference, compare};

use crate::flags::WeightFlags;

#[derive(Args)]
pub struct Arguments {
    /// What examples/save_activations.py wrote
    file: PathBuf,
    /// How far a row may be from the saved one, as a share of its length
    #[arg(long, default_value_t = 0.02, value_name = "SHARE", allow_negative_numbers = true)]
    tolerance: f64,
    #[command(flatten)]
    weights: WeightFlags,
}

pub fn run(Arguments { file, tolerance, weights }: Arguments) -> Result<()> {
    ensure!((0.0..=1.0).contains(&tolerance), "the tolerance must be from 0 to 1, not {tolerance}");
    let (differences, mut out) = (compare(&weights.model, &file, &weights.options())?, io::stdout());
    let mut previous = "the token ids";
    for Difference { module, relative } in &differences {
        writeln!(out, "{relative:8.1e}  {module}")?;
        if *relative > tolerance {
            bail!(
                "the first layer that differs is `{module}`\n  the fault is in it, or between {previous} and it"
            );
        }
        previous = module;
    }
    Ok(writeln!(out, "all {} layers agree within {tolerance}", differences.len())?)
}

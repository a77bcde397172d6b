//! `portfire quantize`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use portfire_formats::Mix;

use crate::signals;

#[derive(Args)]
pub struct Arguments {
    /// A hub name, name:file.gguf, a folder or a .gguf file
    #[arg(short, long)]
    model: String,
    /// q8_0, q6_k, q5_k_m, q4_k_m, q4_0 or f16
    #[arg(long, value_name = "TYPE")]
    quant: Mix,
    /// The file to write, which must not exist
    #[arg(short, long, value_name = "FILE.gguf")]
    output: PathBuf,
}

pub fn run(Arguments { model, quant, output }: Arguments) -> Result<()> {
    let name = output.display();
    ensure!(
        output.symlink_metadata().is_err(),
        "{name} exists already\n  remove it, or choose another --output"
    );
    ensure!(output.extension().is_some_and(|ending| ending == "gguf"), "{name} must end in .gguf");

    signals::remove_drafts_on_exit(|| ())?;
    portfire_engine::quantize::write(&model, quant, &output)?;
    log::info!("wrote {name}: {} in {quant}", HumanBytes(output.metadata()?.len()));
    Ok(())
}

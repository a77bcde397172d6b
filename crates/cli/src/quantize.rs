//! `portfire quantize`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use portfire_formats::Mix;

#[derive(Args)]
pub struct Arguments {
    /// A hub name, name:file.gguf, a folder or a .gguf file
    #[arg(short, long)]
    model: String,
    /// q8_0, q6_k, q4_k_m, q4_0 or f16
    #[arg(long, value_name = "TYPE")]
    quant: Mix,
    /// The file to write, which must not exist
    #[arg(short, long, value_name = "FILE.gguf")]
    output: PathBuf,
}

pub fn run(Arguments { model, quant, output }: Arguments) -> Result<()> {
    static IS_WRITING: AtomicBool = AtomicBool::new(false);
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let name = output.display();
    ensure!(!output.exists(), "{name} exists already\n  remove it, or choose another --output");
    ensure!(output.extension().is_some_and(|ending| ending == "gguf"), "{name} must end in .gguf");

    // Once there is an unfinished file, Ctrl-C leaves time to remove it.
    ctrlc::set_handler(|| {
        if IS_INTERRUPTED.swap(true, Ordering::Relaxed) || !IS_WRITING.load(Ordering::Relaxed) {
            std::process::exit(130);
        }
    })?;
    portfire_engine::quantize::write(&model, quant, &output, || {
        IS_WRITING.store(true, Ordering::Relaxed);
        !IS_INTERRUPTED.load(Ordering::Relaxed)
    })?;
    log::info!("wrote {name}: {} in {quant}", HumanBytes(output.metadata()?.len()));
    Ok(())
}

//! `portfire perplexity`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::ProgressBar;
use portfire_engine::perplexity::measure;
use serde_json::json;

use crate::flags::{ModelFlags, read_text};

/// That of `llama-perplexity`.
const DEFAULT_WINDOW: usize = 512;

#[derive(Args)]
#[command(mut_arg("context", |flag| flag.help("Tokens in a window, whose second half is scored [default: 512]")))]
pub struct Arguments {
    /// UTF-8 text
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let name = arguments.file.display().to_string();
    let text = read_text(File::open(&arguments.file).with_context(|| format!("cannot open {name}"))?, &name)?;
    let window = *arguments.model.text.context.get_or_insert(DEFAULT_WINDOW);
    let engine = arguments.model.load()?;

    let bar = ProgressBar::no_length();
    let perplexity = measure(&engine, &text, |done, windows| {
        bar.set_length(windows as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let perplexity = perplexity?;

    let (value, error, tokens) = (perplexity.value(), perplexity.standard_error(), perplexity.tokens);
    let report = if arguments.json {
        json!({"perplexity": value, "standard_error": error, "tokens": tokens, "context": window, "device": engine.device()}).to_string()
    } else {
        format!("perplexity: {value:.4} ± {error:.4} over {tokens} tokens, in windows of {window}")
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}

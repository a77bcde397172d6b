//! The `portfire` command. Results go to standard output, progress and logs to standard error.

mod bench;
mod chat;
mod compare;
mod doctor;
mod embed;
mod flags;
mod generate;
mod logging;
mod perplexity;
mod quantize;
mod selftest;
mod serve;
mod transcribe;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "portfire", version, about = "Run neural networks on whatever GPU you have")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Talk with a model
    Chat(chat::Arguments),
    /// Continue a prompt, or answer one message
    Generate(generate::Arguments),
    /// Turn speech into text or subtitles, with Whisper
    Transcribe(transcribe::Arguments),
    /// Turn texts into vectors, with a sentence encoder
    Embed(embed::Arguments),
    /// Offer models through the OpenAI and Anthropic APIs
    Serve(serve::Arguments),
    /// Time prefill and decode
    Bench(bench::Arguments),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Arguments),
    /// Write a model as a smaller GGUF file
    Quantize(quantize::Arguments),
    /// Find the first layer that differs from activations saved from transformers
    Compare(compare::Arguments),
    /// List the devices, what each will run, and what is missing
    Doctor(doctor::Arguments),
    /// Check every kernel against its reference on one device
    Selftest(selftest::Arguments),
    #[command(hide = true)]
    BenchWorker { job: String },
}

/// Runs a command line, whose first word is the program's name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = Cli::parse_from(arguments).command;
    logging::start();
    let outcome = catch_unwind(AssertUnwindSafe(|| match command {
        Command::Chat(arguments) => chat::run(arguments),
        Command::Generate(arguments) => generate::run(arguments),
        Command::Transcribe(arguments) => transcribe::run(arguments),
        Command::Embed(arguments) => embed::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Quantize(arguments) => quantize::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Perplexity(arguments) => perplexity::run(arguments),
        Command::BenchWorker { job } => bench::work(&job),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Selftest(arguments) => selftest::run(arguments),
    }));
    match outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("internal fault: {}", logging::last_panic()))) {
        Ok(()) => 0,
        // The reader has all that it wants, as `head` does.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            1
        }
    }
}

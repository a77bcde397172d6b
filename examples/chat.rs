//! Answers each line of its input, as the reply comes: `cargo run --release --example chat -- MODEL`.

use std::io::{Write, stdin, stdout};
use std::ops::ControlFlow;

use anyhow::Context;
use portfire::{Chat, Engine, Options, Settings};

fn main() -> anyhow::Result<()> {
    let model = std::env::args().nth(1).context("usage: chat MODEL")?;
    let engine = Engine::load(&model, &Options::default())?;
    let mut chat = Chat::new();

    for line in stdin().lines() {
        chat.say(&engine, &line?, &Settings::greedy(), |text| {
            print!("{text}");
            if stdout().flush().is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        println!();
    }
    Ok(())
}

//! `portfire completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

use crate::Cli;

#[derive(Args)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(arguments: Arguments) -> Result<()> {
    // The generators would offer hidden commands too, and panic on a closed pipe.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = Command::new("portfire").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "portfire", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

//! Starting this command again, for work that needs a process of its own.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

static RESTART: OnceLock<Vec<OsString>> = OnceLock::new();

/// Gives the program and the arguments that start this command again, where it runs inside an interpreter.
pub fn restart_with(words: Vec<OsString>) {
    RESTART.get_or_init(|| words);
}

pub fn command() -> io::Result<Command> {
    let Some((program, arguments)) = RESTART.get().and_then(|words| words.split_first()) else {
        return Ok(Command::new(std::env::current_exe()?));
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

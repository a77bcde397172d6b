//! Portfire's own log on standard error. `PORTFIRE_LOG=debug` adds that of Burn and CubeCL, and their panics.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use log::{Level, LevelFilter};

static LAST_PANIC: Mutex<String> = Mutex::new(String::new());

/// Writes a line to standard error. If that is full or closed, the work goes on unseen.
pub fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn start() {
    let level = std::env::var("PORTFIRE_LOG").ok().and_then(|level| level.parse().ok());
    let level = level.unwrap_or(LevelFilter::Info);
    // A program that runs the command may have set a logger of its own.
    let _ = env_logger::Builder::new()
        .filter((level < LevelFilter::Debug).then_some("portfire"), level)
        .format(|line, record| {
            let label = if record.level() <= Level::Warn { "warning: " } else { "" };
            writeln!(line, "{label}{}", record.args())
        })
        .try_init();
    // Burn reports a device's failures by panicking, and the engine turns those into errors.
    std::panic::set_hook(Box::new(|panic| {
        log::debug!("{panic}\n{}", std::backtrace::Backtrace::capture());
        *LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner) = panic.to_string();
    }));
}

pub fn last_panic() -> String {
    LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

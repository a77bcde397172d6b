//! Leaving no unfinished file behind when the command is told to end.

use std::process;

use anyhow::Result;
use portfire_formats::Draft;

/// On Ctrl-C, SIGTERM or SIGHUP: removes every [`Draft`], runs `clean_up`, and exits with the status that a
/// shell gives to that signal.
pub fn remove_drafts_on_exit(clean_up: impl Fn() + Send + 'static) -> Result<()> {
    on_signal(move |signal| {
        Draft::abandon_all();
        clean_up();
        process::exit(128 + signal);
    })
}

#[cfg(unix)]
fn on_signal(handle: impl Fn(i32) + Send + 'static) -> Result<()> {
    use libc::{SIG_IGN, SIGHUP, SIGINT, SIGTERM};

    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    // SAFETY: ignoring a signal runs no code. The answer is what was done with it before.
    let is_under_nohup = unsafe { libc::signal(SIGHUP, SIG_IGN) } == SIG_IGN;
    if !is_under_nohup {
        signals.add_signal(SIGHUP)?;
    }
    std::thread::spawn(move || signals.forever().for_each(handle));
    Ok(())
}

#[cfg(not(unix))]
fn on_signal(handle: impl Fn(i32) + Send + 'static) -> Result<()> {
    const SIGINT: i32 = 2;
    Ok(ctrlc::set_handler(move || handle(SIGINT))?)
}

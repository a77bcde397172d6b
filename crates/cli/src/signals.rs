//! Leaving no unfinished file behind when the command is told to end.

use std::process;

use anyhow::Result;
use portfire_formats::Draft;

/// On Ctrl-C, SIGTERM or SIGHUP: removes every [`Draft`], runs `clean_up`, and ends as the signal would have.
pub fn remove_drafts_on_exit(clean_up: impl Fn() + Send + 'static) -> Result<()> {
    before_ending(move || {
        Draft::abandon_all();
        clean_up();
    })
}

#[cfg(unix)]
fn before_ending(last_work: impl Fn() + Send + 'static) -> Result<()> {
    use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM};

    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    // SAFETY: ignoring a signal runs no code. The answer is what was done with it before.
    let is_under_nohup = unsafe { libc::signal(SIGHUP, SIG_IGN) } == SIG_IGN;
    if !is_under_nohup {
        signals.add_signal(SIGHUP)?;
    }
    std::thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        last_work();
        // A shell's loop stops at Ctrl-C only if the signal itself ended the command.
        // SAFETY: the default action runs no code of ours.
        unsafe {
            libc::signal(signal, SIG_DFL);
            libc::raise(signal);
        }
        // A container's first process is deaf to that.
        process::exit(128 + signal);
    });
    Ok(())
}

#[cfg(not(unix))]
fn before_ending(last_work: impl Fn() + Send + 'static) -> Result<()> {
    Ok(ctrlc::set_handler(move || {
        last_work();
        process::exit(130);
    })?)
}

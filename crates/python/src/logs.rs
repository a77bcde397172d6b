//! Portfire's log, for Python's `logging`. A model's thread never takes the GIL, so records wait for a caller.

use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;

static WAITING: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Queue;

impl Log for Queue {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("portfire")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            waiting().push((record.level(), record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

fn waiting() -> MutexGuard<'static, Vec<(Level, String)>> {
    WAITING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start() {
    if log::set_logger(&Queue).is_ok() {
        log::set_max_level(LevelFilter::Debug);
        // Burn reports a device's failures by panicking, and the engine turns those into errors.
        std::panic::set_hook(Box::new(|panic| log::debug!("{panic}")));
    }
}

pub fn deliver(py: Python) -> PyResult<()> {
    let records = std::mem::take(&mut *waiting());
    for (level, message) in records {
        let method = if level == Level::Warn { "warning".into() } else { level.as_str().to_lowercase() };
        py.import("logging")?.call_method1("getLogger", ("portfire",))?.call_method1(method, (message,))?;
    }
    Ok(())
}

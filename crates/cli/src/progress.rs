//! The engine's progress, on standard error. It shows only on a terminal, and leaves nothing behind.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use portfire_engine::progress::Task;

/// A spinner, until it learns its length.
struct Bar(ProgressBar);

impl Task for Bar {
    fn advance(&self, done: u64, size: u64) {
        if self.0.length().is_none() {
            let style =
                ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes} {eta}");
            self.0.set_style(style.expect("the template is valid"));
            self.0.set_position(done);
            // A download may resume midway.
            self.0.reset_eta();
        }
        self.0.set_length(size);
        self.0.set_position(done);
    }
}

pub fn begin(name: &str) -> Option<Box<dyn Task>> {
    let bar = Some(ProgressBar::new_spinner()).filter(|bar| !bar.is_hidden())?;
    bar.enable_steady_tick(Duration::from_millis(100));
    Some(Box::new(Bar(bar.with_message(name.to_owned()).with_finish(ProgressFinish::AndClear))))
}

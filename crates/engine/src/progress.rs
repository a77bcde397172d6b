//! Progress lines on standard error. They show only on a terminal, and leave nothing behind.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bytes(message: &'static str, bytes: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}");
    ProgressBar::new(bytes as u64)
        .with_message(message)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

pub fn download(file: &str, done: u64, size: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {eta}");
    let bar = ProgressBar::new(size)
        .with_message(file.escape_debug().to_string())
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
        .with_position(done);
    // What an earlier run fetched says nothing of the speed.
    bar.reset_eta();
    bar
}

pub fn waiting(message: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

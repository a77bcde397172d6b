//! The crate as its users see it. The speeds here are made up.

mod peer;
mod saved;
mod shown;

use std::fmt::Debug;

use portfire_report::{Result, Row, Test};

fn row(engine: &str, device: &str, speed: f64) -> Row {
    Row {
        engine: engine.into(),
        device: device.into(),
        card: "Card".into(),
        model: "m:q4_0".into(),
        test: Test::Decode,
        tokens: 128,
        batch: 1,
        tokens_per_second: Some(speed),
        ..Row::default()
    }
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

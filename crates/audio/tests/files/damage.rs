//! Whatever the bytes, there are samples or an error.

use std::io::Cursor;
use std::sync::atomic::{AtomicBool, Ordering};

use portfire_audio::{Audio, RATE};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{Studio, play};

#[test]
fn half_a_file_is_called_truncated() {
    let studio = Studio::new();
    for output in ["a.opus", "a.webm", "a.mp3", "-c:a libopus a.mp4", "-movflags faststart a.m4a"] {
        let mut file = studio.ffmpeg(&format!("-i speech.wav {output}"));
        file.truncate(file.len() / 2);
        for audio in [Audio::bytes(output, file.clone()), Audio::reader(output, Cursor::new(file))] {
            let error = play(audio).unwrap_err().to_string();
            assert!(error.contains("truncated"), "{error}");
        }
    }
}

#[test]
fn a_codec_that_is_not_decoded_is_named() {
    let file = Studio::new().ffmpeg("-i speech.wav -ar 48000 -c:a ac3 a.mkv");
    let error = play(Audio::bytes("it", file)).unwrap_err().to_string();
    assert!(error.starts_with("it holds Dolby AC-3") && error.contains("ffmpeg -i"), "{error}");
}

#[test]
fn frames_are_not_picked_out_of_a_container_that_is_not_read() {
    let studio = Studio::new();
    for (output, name) in [
        ("a.avi", "an AVI file"),
        ("a.flv", "an FLV file"),
        ("a.asf", "a Windows Media file"),
        ("a.mpg", "an MPEG program stream"),
        ("a.ts", "an MPEG transport stream"),
        ("a.m2ts", "an MPEG transport stream"),
    ] {
        let file = studio.ffmpeg(&format!("-i speech.wav -t 1 -ar 22050 -c:a libmp3lame {output}"));
        let error = play(Audio::bytes("it", file)).unwrap_err().to_string();
        assert!(error.starts_with(&format!("it is {name}")) && error.contains("ffmpeg -i"), "{error}");
    }
}

#[test]
fn a_fragment_of_billions_of_packets_is_refused() {
    let mut file = Studio::new().ffmpeg("-i speech.wav -t 0.1 -movflags frag_keyframe+empty_moov a.m4a");
    let count = file.windows(4).position(|it| it == b"trun").unwrap() + 8;
    file[count] = 0xff;
    let error = play(Audio::bytes("it", file)).unwrap_err().to_string();
    assert!(error.contains("more packets than it has bytes"), "{error}");
}

#[test]
fn changed_bytes_cause_no_panic_in_this_crate() {
    // Panics are caught, for Symphonia's sake, so only a hook sees ours.
    let report = std::panic::take_hook();
    static IS_OURS: AtomicBool = AtomicBool::new(false);
    std::panic::set_hook(Box::new(move |panic| {
        let is_ours = panic.location().is_some_and(|place| place.file().starts_with("crates/audio/src"));
        IS_OURS.fetch_or(is_ours, Ordering::Relaxed);
        report(panic);
    }));
    let studio = Studio::new();
    let fragments = "-movflags frag_keyframe+delay_moov -frag_duration 50000 a.m4a";
    for output in ["a.webm", "-c:a libopus a.mp4", fragments, "-rf64 always a.wav", "a.mp3", "a.aac"] {
        let file = studio.ffmpeg(&format!("-i speech.wav -t 0.1 -b:a 16k {output}"));
        let byte = prop_oneof![Just(0), Just(1), Just(255), any::<u8>()];
        let changes = proptest::collection::vec((any::<Index>(), byte), 1..8);
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&(changes, any::<bool>()), |(changes, is_piped)| {
            let mut file = file.clone();
            let reach = if file.starts_with(b"RF64") { 120 } else { file.len() };
            changes.iter().for_each(|(at, byte)| file[at.index(reach)] = *byte);
            let mut audio =
                if is_piped { Audio::reader("it", Cursor::new(file)) } else { Audio::bytes("it", file) };
            while let Ok(count @ 1..) = audio.peek(RATE).map(<[f32]>::len) {
                audio.skip(count);
            }
            prop_assert!(!IS_OURS.swap(false, Ordering::Relaxed));
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{output}: {failure}"));
    }
}

//! Files that ffmpeg writes, against the speech that went into them and against its own decoders.

mod damage;
mod forms;
mod times;

use std::fs;
use std::io::Cursor;
use std::process::Command;

use portfire_audio::{Audio, RATE, Result};
use tempfile::TempDir;

/// A folder with `speech.wav`, of 5.7 seconds, and perhaps `video.mkv`, of 12 with no sound.
struct Studio(TempDir);

impl Studio {
    fn new() -> Self {
        let data = std::env::var("PORTFIRE_TEST_DATA").expect("run the tests with scripts/test");
        let studio = Self(TempDir::new().unwrap());
        fs::copy(format!("{data}/speech/english.wav"), studio.0.path().join("speech.wav")).unwrap();
        studio
    }

    fn with_video() -> Self {
        let studio = Self::new();
        studio.ffmpeg("-f lavfi -i color=s=16x16:r=5:d=12 -c:v libvpx-vp9 video.mkv");
        studio
    }

    /// What it writes to its last argument, which may be `-`.
    fn ffmpeg(&self, words: &str) -> Vec<u8> {
        let mut command = Command::new("ffmpeg");
        command.args(["-v", "error", "-y"]).args(words.split_whitespace()).current_dir(&self.0);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        match words.rsplit(' ').next().unwrap() {
            "-" => output.stdout,
            name => fs::read(self.0.path().join(name)).unwrap(),
        }
    }

    fn decoded(&self, input: &str) -> Vec<f32> {
        let bytes = self.ffmpeg(&format!("{input} -ar 16000 -ac 1 -f f32le -"));
        bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    fn speech(&self) -> Vec<f32> {
        self.decoded("-i speech.wav")
    }
}

/// With silence for its gaps.
fn play(mut audio: Audio) -> Result<Vec<f32>> {
    let mut sound = Vec::new();
    while let count @ 1.. = audio.peek(usize::MAX)?.len() {
        sound.resize(audio.position(), 0.0);
        sound.extend(audio.peek(count)?);
        audio.skip(count);
    }
    assert_eq!(audio.seconds(), Some(sound.len() as f64 / RATE as f64));
    Ok(sound)
}

/// A pipe must give the same.
#[track_caller]
fn played(file: &[u8], name: &str) -> Vec<f32> {
    let sound = play(Audio::bytes(name, file.to_vec())).unwrap();
    assert!(sound == play(Audio::reader(name, Cursor::new(file.to_vec()))).unwrap(), "{name}");
    sound
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f32::MIN_POSITIVE)
}

fn index(seconds: f64) -> usize {
    (seconds * RATE as f64).round() as usize
}

/// That the moment `spoken` of `speech` is in `sound` at `heard`, give or take `slack`.
#[track_caller]
fn assert_is_at(sound: &[f32], heard: f64, (speech, spoken): (&[f32], f64), slack: f64, name: &str) {
    let moment = &speech[index(spoken)..][..RATE / 10];
    let starts = index(heard - slack)..=index(heard + slack);
    let best = starts.filter_map(|start| sound.get(start..start + moment.len())).map(|it| cosine(it, moment));
    let best = best.fold(0.0, f32::max);
    assert!(
        best > 0.85,
        "{name}: {spoken} s is not at {heard} s, of {}: {best}",
        sound.len() as f64 / RATE as f64
    );
}

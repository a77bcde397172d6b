//! Whisper against `transformers`.

use portfire::{Audio, Kernels, Options, TranscribeSettings, Transcriber, Transcript};
use portfire_audio::{HOP, Mel, RATE};
use portfire_engine::speech::bench::Bench;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::on_every_device;
use crate::support::{On, data, recorded};

#[derive(Deserialize)]
struct Case {
    audio: String,
    num_beams: Option<usize>,
    task: Option<String>,
    prompt: Option<String>,
    tokens: Vec<u32>,
    #[serde(default)]
    text: String,
}

impl Case {
    /// With no fallback, as `transformers` ran.
    fn hear(&self, model: &str, mut options: Options, audio: Audio) -> Transcript {
        options.beam_size = self.num_beams.unwrap_or(1);
        let mut settings = TranscribeSettings::default();
        settings.fallback = false;
        settings.translate = self.task.is_some();
        settings.initial_prompt = self.prompt.clone();
        settings.language = (model == "tiny-whisper").then(|| "en".into());
        Transcriber::load(&data(model), &options).unwrap().transcribe(audio, &settings).unwrap()
    }
}

fn cases<T: DeserializeOwned>(name: &str) -> Vec<T> {
    serde_json::from_value(recorded::<serde_json::Value>(name)["cases"].take()).unwrap()
}

pub fn recording(name: &str) -> String {
    data(format!("speech/{name}"))
}

fn first_samples(name: &str, seconds: usize) -> Vec<f32> {
    Audio::file(recording(name)).peek(seconds * RATE).unwrap().into()
}

fn tokens(transcript: &Transcript) -> Vec<u32> {
    transcript.segments.iter().flat_map(|segment| segment.tokens.clone()).collect()
}

pub fn words(text: &str) -> Vec<String> {
    let words = text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

/// Against what was spoken in `long.wav`, in percent.
pub fn word_error_rate(text: &str) -> f64 {
    let spoken = words(&std::fs::read_to_string(recording("long.txt")).unwrap());
    100.0 * strsim::generic_levenshtein(&words(text), &spoken) as f64 / spoken.len() as f64
}

#[test]
fn log_mel_features() {
    #[derive(Deserialize)]
    struct Features {
        audio: String,
        bands: usize,
        values: Vec<f32>,
    }
    for Features { audio, bands, values } in cases("log-mel") {
        let ours = Mel::new(bands).features(&first_samples(&audio, 30), 30 * RATE / HOP);
        let errors: Vec<f32> = ours.iter().step_by(211).zip(&values).map(|(a, b)| (a - b).abs()).collect();
        assert!(errors.len() == values.len() && errors.iter().all(|&error| error < 1e-3), "{audio}");
    }
}

fn real_model(model: &str) {
    for case in cases::<Case>(&model.replace('.', "-")) {
        let heard = case.hear(model, On::Cpu.options(), Audio::file(recording(&case.audio)));
        let name = format!("{model}, {}, {:?} beams, {:?}", case.audio, case.num_beams, case.task);
        if case.audio == "long.wav" {
            let [ours, theirs] = [&heard.text, &case.text].map(|text| word_error_rate(text));
            println!("{name}: {ours:.1}% of words wrong; transformers {theirs:.1}%");
            assert!(ours <= theirs + 2.0, "{name}: {}", heard.text);
        } else {
            assert_eq!(tokens(&heard), case.tokens, "{name}:\n {}\n{}", heard.text, case.text);
        }
    }
}

#[test]
fn whisper_tiny() {
    real_model("whisper-tiny");
}

#[test]
fn whisper_tiny_for_english() {
    real_model("whisper-tiny.en");
}

#[test]
fn whisper_base() {
    real_model("whisper-base");
}

fn assert_random_model_agrees(options: &Options, tolerance: f32) {
    #[derive(Deserialize)]
    struct Position {
        logprobs: Vec<(u32, f32)>,
    }
    let probed = Bench::load(&data("tiny-whisper"), options).unwrap().probe().unwrap();
    let positions = cases::<Position>("tiny-whisper-logprobs");
    assert_eq!(probed.len(), positions.len());
    for (got, want) in probed.iter().zip(positions) {
        for (token, want) in want.logprobs {
            let got = got.iter().find(|(other, _)| *other == token).unwrap().1;
            assert!((got - want).abs() <= tolerance, "token {token}: {got}, not {want}");
        }
    }
    for case in cases::<Case>("tiny-whisper") {
        let heard = case.hear("tiny-whisper", options.clone(), Audio::samples(first_samples(&case.audio, 3)));
        assert!(case.tokens.len() > 8, "the text must reach a second page");
        assert_eq!(tokens(&heard), case.tokens, "{:?} beams", case.num_beams);
    }
}

fn random_model(on: On) {
    assert_eq!(Transcriber::load(&data("tiny-whisper"), &on.options()).unwrap().kernels(), "fused");
    assert_random_model_agrees(&on.options(), 0.04);
}

on_every_device!(random_model);

#[test]
fn random_model_as_plain_kernels() {
    let mut options = On::Cpu.options();
    options.kernels = Kernels::Plain;
    assert_random_model_agrees(&options, 0.004);
}

#[test]
fn words_end_when_transformers_says() {
    #[derive(Deserialize)]
    struct Times {
        ends: Vec<(String, f64)>,
    }
    let (mut options, mut settings) = (On::Cpu.options(), TranscribeSettings::default());
    (options.beam_size, settings.word_timestamps) = (1, true);
    let mut transcriber = Transcriber::load(&data("whisper-base"), &options).unwrap();
    let heard = transcriber.transcribe(Audio::file(recording("english.wav")), &settings).unwrap();
    let ours: Vec<_> = heard.segments.iter().flat_map(|segment| &segment.words).collect();
    let mut theirs = cases::<Times>("word-times").remove(0).ends;
    theirs.retain(|(token, _)| token.starts_with(' '));
    assert_eq!(ours.len(), theirs.len());
    for (word, (token, end)) in ours.iter().zip(theirs) {
        assert!(word.text.starts_with(&token) && (word.end - end).abs() <= 0.1, "{word:?}, not {end}");
    }
}

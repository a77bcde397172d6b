//! Encoder-decoders of text against `transformers`.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use portfire::{FinishReason, Kernels, Options, Quant, TranslateSettings, Translator};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::on_every_device;
use crate::support::{On, Ran, data, on_cpu, recorded, run, with_setting};

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    text: String,
    languages: Option<[String; 2]>,
    beams: usize,
    prefix: String,
    max_tokens: Option<usize>,
    source: Vec<u32>,
    best: Vec<Text>,
    target: String,
    logprobs: Vec<f32>,
}

#[derive(Deserialize)]
struct Text {
    text: String,
    tokens: Vec<u32>,
    score: Option<f32>,
}

impl Case {
    fn settings(&self) -> TranslateSettings {
        let mut settings = TranslateSettings::default();
        (settings.from, settings.to) = self.languages.clone().map(<(_, _)>::from).unzip();
        (settings.beam_size, settings.n_best) = (Some(self.beams), Some(self.best.len()));
        (settings.prefix, settings.max_tokens) = (Some(self.prefix.clone()), self.max_tokens);
        settings
    }
}

fn cases(name: &str) -> Vec<Case> {
    recorded::<Expected>(name).cases
}

fn assert_scores(translator: &mut Translator, name: &str, tolerance: f32) {
    let cases = cases(name);
    let pairs = Vec::from_iter(cases.iter().map(|case| (&case.text[..], &case.target[..])));
    for (got, case) in translator.score(&pairs, &cases[0].settings()).unwrap().iter().zip(&cases) {
        let worst =
            got.logprobs.iter().zip(&case.logprobs).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
        assert!(got.logprobs.len() == case.logprobs.len() && worst <= tolerance, "{name} is off by {worst}");
    }
}

/// Cases with the same settings run together, `copies` times over.
fn assert_matches(options: &Options, name: &str, copies: usize) {
    let mut translator = Translator::load(&data(name), options).unwrap();
    assert_scores(&mut translator, name, 0.04);
    for alike in cases(name).chunk_by(|first, second| first.beams == second.beams) {
        let texts = Vec::from_iter(alike.iter().map(|case| &case.text)).repeat(copies);
        let found = translator.translate(&texts, &alike[0].settings()).unwrap();
        assert_eq!(found.len(), texts.len());
        for (got, case) in found.iter().zip(alike.iter().cycle()) {
            assert_eq!(got.len(), case.best.len());
            for (got, want) in got.iter().zip(&case.best) {
                assert_eq!(
                    (&got.tokens, &got.text),
                    (&want.tokens, &want.text),
                    "{name}, {} beams",
                    case.beams
                );
                let is_near = |score: f32| (got.score - score).abs() < 0.02;
                assert!(want.score.is_none_or(is_near), "{name}: {} is not {:?}", got.score, want.score);
            }
        }
    }
}

/// The first passes f16's range.
fn t5_and_marian(on: On) {
    ["tiny-flan", "tiny-marian"].into_iter().for_each(|name| assert_matches(&on.options(), name, 1));
}

fn the_other_families(on: On) {
    for name in ["tiny-t5", "tiny-bart", "tiny-mbart", "tiny-m2m"] {
        assert_scores(&mut Translator::load(&data(name), &on.options()).unwrap(), name, 0.04);
    }
}

on_every_device!(slow: t5_and_marian, the_other_families);

/// More beams than a step holds.
#[test]
fn each_familys_rules() {
    for name in ["tiny-t5", "tiny-bart", "tiny-mbart", "tiny-m2m"] {
        assert_matches(&On::Cpu.options(), name, 21);
    }
}

#[test]
fn plain_kernels() {
    let mut options = On::Cpu.options();
    options.kernels = Kernels::Plain;
    assert_matches(&options, "tiny-t5", 1);
}

fn real_t5(on: On) {
    ["t5-small", "flan-t5-small"].into_iter().for_each(|name| assert_matches(&on.options(), name, 1));
}

fn real_bart(on: On) {
    assert_matches(&on.options(), "bart-large-cnn", 1);
}

on_every_device!(real: real_t5, real_bart);

#[test]
fn in_eight_bits() {
    let mut options = On::Cpu.options();
    options.quant = Some(Quant::Q8_0);
    for name in ["t5-small", "flan-t5-small"] {
        let (mut translator, case) =
            (Translator::load(&data(name), &options).unwrap(), cases(name).remove(0));
        assert_scores(&mut translator, name, 0.5);
        assert_eq!(
            translator.translate(&[&case.text], &case.settings()).unwrap()[0][0].text,
            case.best[0].text
        );
    }
}

fn translate(flags: &str, input: impl AsRef<[u8]>) -> Ran {
    run(&mut on_cpu(&format!("translate --from en --to de {flags}"), "t5-small"), input)
}

#[test]
fn a_line_for_each_line_however_the_text_was_saved() {
    let cases = cases("t5-small");
    let [first, second] = [0, 2].map(|at| cases[at].text.split_once(": ").unwrap().1);
    let want = format!("{}\n\n\n{}\n", cases[0].best[0].text, cases[2].best[0].text);
    assert_eq!(translate("", format!("{first}\n\n \n{second}\n")).ok(), want);
    assert_eq!(translate("", format!("\u{feff}{first}\r\n\r\n\t\r\n{second}")).ok(), want);
    assert_eq!(translate("", "").ok(), "");

    let report = translate("--json --beam-size 4 --n-best 2", first).json();
    let want = &cases.iter().find(|case| case.beams == 4).unwrap().best;
    assert_eq!(
        [&report["tokens"], &report["alternatives"][0]["tokens"]],
        [&json!(want[0].tokens), &json!(want[1].tokens)]
    );
}

#[test]
fn a_line_is_answered_before_the_next_is_sent() {
    let mut command = on_cpu("translate --to German", "t5-small");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for _ in 0..2 {
        writeln!(child.stdin.as_ref().unwrap(), "The house is wonderful.").unwrap();
        assert_eq!(answers.next().unwrap().unwrap(), cases("t5-small")[0].best[0].text);
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_long_line_is_translated_to_its_end() {
    let (sentence, german) = ("The house is wonderful.", cases("t5-small").remove(0).best.remove(0).text);
    assert_eq!(translate("", [sentence; 120].join(" ")).ok().trim_end(), [&german[..]; 120].join(" "));

    // Here it is the model's own limit on a text that the line passes.
    let brief = with_setting("t5-small", "generation_config.json", "max_length", json!(10));
    let mut translator = Translator::load(brief.path().to_str().unwrap(), &On::Cpu.options()).unwrap();
    let mut settings = TranslateSettings::default();
    settings.to = Some("de".into());
    let whole = translator
        .translate(&[format!("{sentence} The night is long. {sentence}")], &settings)
        .unwrap()
        .concat()
        .remove(0);
    assert!(
        whole.finish_reason == FinishReason::Stop && whole.text.matches(&german).count() == 2,
        "{whole:?}"
    );
}

#[test]
fn scoring_a_file_of_targets() {
    let (case, targets) = (cases("tiny-t5").remove(0), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&targets, &case.target).unwrap();
    let score = |input: &str| run(on_cpu("translate", "tiny-t5").arg("--score").arg(targets.path()), input);
    let got: f32 = score(&case.text).ok().trim().parse().unwrap();
    assert!((got - case.logprobs.iter().sum::<f32>()).abs() < 0.1, "{got}");
    score("a\nb").fails(&["fewer lines"]);
    score("").fails(&["more lines"]);
}

#[test]
fn generate_takes_these_models_too() {
    let case = cases("t5-small").remove(1);
    let generate = |flags: &str| {
        run(on_cpu(&format!("generate {flags}"), "t5-small").args(["--prompt", &case.text]), "")
    };
    let report = generate("--json --logprobs 2").json();
    assert_eq!(
        [&report["prompt_tokens"], &report["tokens"]],
        [&json!(case.source), &json!(case.best[0].tokens)]
    );
    assert!(report["finish_reason"] == "stop" && report["logprobs"][0][0]["token"] == case.best[0].tokens[0]);
    assert_eq!(generate("").ok().trim_end(), case.best[0].text);
    assert_eq!(generate("--stop ,").ok().trim_end(), case.best[0].text.split(',').next().unwrap());
    let sampled =
        |seed| generate(&format!("--json --temperature 2 --top-k 0 --max-tokens 9 --seed {seed}")).json();
    let [first, again, other] = [1, 1, 2].map(|seed| Value::clone(&sampled(seed)["tokens"]));
    assert!(first == again && first != other);
    generate("--presence-penalty 1").fails(&["penalty"]);
    run(&mut on_cpu("generate --token-ids 640", "tiny-t5"), "").fails(&["outside the vocabulary"]);
}

#[test]
fn bad_input_is_refused_by_name() {
    let broken = translate("", b"The house is wonderful.\n\xff\n");
    broken.fails(&["line 2", "UTF-8"]);
    assert_eq!(broken.out.lines().count(), 1);
    translate("", "a".repeat((1 << 20) + 1)).fails(&["line 1", "1 MiB"]);
    translate("absent.txt", "").fails(&["absent.txt"]);
    translate("--beam-size 33", "").fails(&["1 to 32"]);
    translate("--json --n-best 2", "").fails(&["beam size"]);
    translate("--length-penalty nan", "").fails(&["length penalty"]);
    run(&mut on_cpu("translate --to Klingon", "tiny-m2m"), "").fails(&["Klingon"]);
    run(&mut on_cpu("translate", "tiny-m2m"), "").fails(&["--to"]);
    run(&mut on_cpu("translate", "smollm2"), "").fails(&["cannot translate", "`chat`"]);
    run(&mut on_cpu("chat", "tiny-t5"), "").fails(&["`translate`"]);
}

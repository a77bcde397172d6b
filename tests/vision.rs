//! Models that see, against `transformers`: from an image's file to the log-probabilities.

use std::ops::ControlFlow;
use std::process::Command;

use portfire::{Completion, Engine, Image, Kernels, Message, Options, Speculate};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::on_every_device;
use crate::support::{On, PORTFIRE, data, difference, edited, exactly, on_cpu, recorded, run, with_setting};

const FAMILIES: [&str; 7] =
    ["smolvlm", "qwen35", "qwen3-vl", "qwen3-vl-moe", "gemma3", "gemma4", "gemma4-large"];
const TOLERANCE: f32 = 0.04;

#[derive(Deserialize)]
struct Recorded {
    /// An image's width and height, and the tokens of a prompt with it.
    lengths: Vec<[usize; 3]>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    /// Text, and the names of pictures.
    parts: Vec<String>,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<Vec<(u32, f32)>>,
}

fn cases(name: &str) -> Vec<Case> {
    recorded::<Recorded>(&format!("vision-{name}")).cases
}

fn path(name: &str) -> String {
    data(format!("vision/{name}"))
}

fn picture(name: &str) -> Image {
    Image::open(path(name)).unwrap()
}

fn ask(engine: &Engine, message: Message, tokens: usize) -> portfire::Result<Completion> {
    engine.chat(&[message], &exactly(tokens), |_| ControlFlow::Continue(()))
}

impl Case {
    fn message(&self) -> Message {
        self.parts.iter().fold(Message::user(""), |message, part| {
            if part.ends_with(".png") { message.then_image(picture(part)) } else { message.then_text(part) }
        })
    }

    #[track_caller]
    fn check(&self, engine: &Engine, name: &str, tolerance: f32) -> Completion {
        let reply = ask(engine, self.message(), self.tokens.len()).unwrap();
        assert_eq!(reply.prompt_tokens, self.prompt_tokens, "{name}, {:?}", self.parts);
        for (step, (got, want)) in reply.logprobs.iter().zip(&self.logprobs).enumerate() {
            let error = difference(got, want.iter().copied());
            assert!(error <= tolerance, "{name}, {:?}: token {step} is off by {error}", self.parts);
        }
        assert_eq!(reply.tokens, self.tokens, "{name}, {:?}", self.parts);
        reply
    }
}

/// A software card takes seconds for each image, so it gets only the case with two.
fn assert_sees(on: On, name: &str) {
    let engine = on.load(&path(name));
    cases(name)[1].check(&engine, name, TOLERANCE);
    assert_eq!((engine.kernels(), engine.has_hardware_graph()), ("fused", on.has_graphs()), "{name}");
}

fn smolvlm(on: On) {
    assert_sees(on, "smolvlm");
}

fn qwen(on: On) {
    assert_sees(on, "qwen35");
    assert_sees(on, "qwen3-vl");
}

fn gemma3(on: On) {
    assert_sees(on, "gemma3");
}

fn gemma4(on: On) {
    assert_sees(on, "gemma4");
    assert_sees(on, "gemma4-large");
}

on_every_device!(slow: smolvlm, qwen, gemma3, gemma4);

fn check_all(model: &str, expected: &str, tolerance: f32, change: impl FnOnce(&mut Options)) {
    let mut options = On::Cpu.options();
    change(&mut options);
    let engine = Engine::load(&path(model), &options).unwrap();
    cases(expected).iter().for_each(|case| drop(case.check(&engine, model, tolerance)));
}

#[test]
fn from_gguf_and_as_plain_kernels() {
    for name in FAMILIES {
        check_all(name, name, 0.002, |options| options.kernels = Kernels::Plain);
        let converted = format!("{name}-gguf");
        check_all(&converted, if name.starts_with("gemma4") { &converted } else { name }, TOLERANCE, |_| ());
    }
}

/// Steps that would end within an image, shared by several replies, with guesses.
#[test]
fn in_short_steps_and_in_a_batch() {
    for name in FAMILIES {
        let mut options = On::Cpu.options();
        (options.step_tokens, options.sequences) = (if name == "gemma4-large" { 71 } else { 37 }, 3);
        options.speculate = Speculate::Auto;
        let (engine, cases) = (Engine::load(&path(name), &options).unwrap(), cases(name));
        std::thread::scope(|scope| {
            for case in cases.iter().chain(&cases) {
                scope.spawn(|| case.check(&engine, name, TOLERANCE));
            }
        });
    }
}

#[test]
fn an_image_of_any_shape_takes_as_many_tokens_as_in_transformers() {
    for name in FAMILIES {
        let mut options = On::Cpu.options();
        options.context = Some(8192);
        let engine = Engine::load(&path(name), &options).unwrap();
        for [width, height, length] in recorded::<Recorded>(&format!("vision-{name}")).lengths {
            let image = Image::from_rgb(width, height, vec![0; 3 * width * height]).unwrap();
            let reply = ask(&engine, Message::user("Look").with_image(image), 0).unwrap();
            assert_eq!(reply.prompt_tokens.len(), length, "{name}, {width} x {height}");
        }
    }
}

#[test]
fn an_image_is_cached_and_one_that_differs_in_a_pixel_is_not() {
    for name in FAMILIES {
        let (engine, case) = (On::Cpu.load(&path(name)), &cases(name)[0]);
        let long = "?".repeat(200);
        let about = |image, text: &str| ask(&engine, Message::user(text).with_image(image), 1).unwrap().stats;
        about(picture("wide.png"), &long);
        // Whole pages are shared, and the image is followed by at most 20 tokens.
        let again = case.check(&engine, name, TOLERANCE).stats;
        assert!(again.reused > 0 && again.prefilled < 32 + 20, "{name}: {again:?}");

        let mut rgb = picture("wide.png").rgb().to_vec();
        rgb[0] ^= 0x80;
        let other = about(Image::from_rgb(150, 100, rgb).unwrap(), &long);
        assert!(other.reused < 12, "{name} reused {}", other.reused);
    }
}

fn the_real_smolvlm_reads_a_word(on: On) {
    let case = &cases("real")[0];
    let mut command = Command::new(PORTFIRE);
    command.args("generate --temperature 0 --json --logprobs 5 --max-tokens 6 --device".split(' '));
    command.args([on.device(), "-m", &data("smolvlm")]);
    let reply = run(command.args(["--image", &path(&case.parts[0]), "--chat", &case.parts[1]]), "").json();
    assert_eq!(reply["prompt_tokens"], json!(case.prompt_tokens));
    assert!(reply["text"].as_str().unwrap().to_uppercase().contains("TIGER"), "{}", reply["text"]);
    for (got, want) in reply["logprobs"].as_array().unwrap().iter().zip(&case.logprobs) {
        assert_eq!(got[0]["token"], want[0].0);
        assert!(
            (got[0]["logprob"].as_f64().unwrap() as f32 - want[0].1).abs() <= TOLERANCE,
            "{got}, {want:?}"
        );
    }
}

on_every_device!(real: the_real_smolvlm_reads_a_word);

#[test]
fn a_chat_encodes_an_image_once_and_saves_it() {
    let folder = TempDir::new().unwrap();
    let (file, wide) = (folder.path().join("chat.json"), path("wide.png"));
    let chat = |model: &str, lines: String| {
        let mut command = on_cpu("chat --temperature 0 --max-tokens 6", model);
        run(command.env("PORTFIRE_LOG", "debug"), lines)
    };
    let model = path("qwen3-vl");
    let whole = chat(&model, format!("/image '{wide}'\nLook\n/save {}\nAgain\n", file.display()));
    assert_eq!(whole.err.matches("encoded Image(150 x 100)").count(), 1, "{}", whole.err);
    let first = chat(&model, format!("/image {}\n/image\n/image {wide}\nLook\n", path("tall.png"))).ok();
    let second = chat(&model, format!("/load {}\nAgain\n", file.display())).ok();
    assert_eq!(whole.ok(), first.clone() + &second);
    assert_ne!(first, chat(&model, "Look\n".into()).ok());

    let mut saved: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    assert_eq!(saved["version"], 2);
    chat("smollm2", format!("/load {}\n", file.display())).fails(&["does not take images"]);
    saved["messages"][0]["images"][0]["at"] = json!(99);
    std::fs::write(&file, saved.to_string()).unwrap();
    chat(&model, format!("/load {}\n/image absent.png\n", file.display())).fails(&["no place", "absent.png"]);
}

#[test]
fn what_cannot_see_says_why_and_still_reads_text() {
    let generate = |model: &std::path::Path, image: Option<&str>| {
        let mut command = on_cpu("generate --chat Look --max-tokens 1", model);
        run(command.args(image.iter().flat_map(|image| ["--image", image])), "")
    };
    let alone = TempDir::new().unwrap();
    std::fs::copy(path("gemma3-gguf/model.gguf"), alone.path().join("model.gguf")).unwrap();
    let other = std::fs::read(path("smolvlm-gguf/mmproj.gguf")).unwrap();
    let mismatched = edited("vision/gemma3-gguf", "mmproj.gguf", |bytes| *bytes = other);
    let cut = edited("vision/gemma3-gguf", "mmproj.gguf", |bytes| bytes.truncate(9000));
    let unknown = with_setting("vision/gemma3", "preprocessor_config.json", "resample", json!(0));
    let misshapen = with_setting("vision/smolvlm", "config.json", "scale_factor", json!(4));
    for (model, cause) in [
        (data("smollm2").as_ref(), "no encoder of images"),
        (alone.path(), "no mmproj file"),
        (mismatched.path(), "another model's encoder"),
        (cut.path(), "truncated"),
        (unknown.path(), "`resample` is 0"),
        (misshapen.path(), "modality_projection"),
    ] {
        generate(model, None).ok();
        generate(model, Some(&path("wide.png"))).fails(&[cause]);
    }
    let model = path("gemma3");
    generate(model.as_ref(), Some(&path("gemma3/config.json"))).fails(&["config.json is not a PNG"]);
    run(&mut on_cpu("generate --prompt Look --image a.png", &model), "").fails(&["--image"]);
}

#[test]
fn an_image_that_cannot_run_is_refused() {
    let refusal = |name, change: fn(&mut Options), image| {
        let mut options = On::Cpu.options();
        change(&mut options);
        let engine = Engine::load(&path(name), &options).unwrap();
        let message = Message::user("Look").with_image(image);
        assert!(engine.encode_chat(std::slice::from_ref(&message)).is_err());
        ask(&engine, message, 1).unwrap_err().to_string()
    };
    let (wide, line) = (picture("wide.png"), Image::from_rgb(201, 1, [0; 603]).unwrap());
    assert!(refusal("gemma3", |options| options.step_tokens = 35, wide.clone()).contains("36 rows"));
    assert!(refusal("qwen35", |options| options.context = Some(64), wide).contains("the context holds 64"));
    assert!(refusal("qwen35", |_| (), line).contains("at most 200 times"));
}

/// The cap holds the model and a step of its own, but no step of 2,000 patches beside them.
#[test]
fn an_encoder_with_no_room_on_the_card_runs_on_the_cpu() {
    let case = &cases("gemma4-gguf")[0];
    let mut command = On::Amd("gfx1100")
        .portfire("generate --device hip --gpu-memory 290MiB --temperature 0 --max-tokens 2 --json");
    command.args([
        "--model",
        &path("gemma4-gguf"),
        "--image",
        &path(&case.parts[0]),
        "--chat",
        &case.parts[1],
    ]);
    let ran = run(&mut command, "");
    ran.says(&["the encoder of images runs on the CPU"]);
    assert_eq!((&ran.json()["device"], &ran.json()["tokens"]), (&json!("hip:0"), &json!(case.tokens[..2])));
}

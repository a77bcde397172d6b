//! A model's layers on several devices.

use portfire::{Engine, Options, Speculate, Split};
use serde_json::json;

use crate::agreement::{assert_agrees, assert_recorded};
use crate::support::{On, Ran, data, exactly, example, expected, run};

fn spread(devices: &str, share: Option<f64>) -> Options {
    let mut options = Options::default();
    (options.device, options.expert_share, options.context) = (devices.parse().unwrap(), share, Some(128));
    (options.split, options.speculate) = (Split::Layers, Speculate::Off);
    options
}

fn on_two_cards(on: On) {
    let both = format!("{},{}", on.device(), on.device().replace(":0", ":1"));
    for (name, share) in [
        ("tiny-llama3", None),
        ("tiny-gemma3", None),
        ("tiny-gemma4", None),
        ("tiny-gemma4-moe", Some(0.5)),
        ("tiny-granite-moe", None),
        ("tiny-ministral3", None),
        ("tiny-qwen35-moe", None),
        ("tiny-qwen3-moe", Some(0.5)),
    ] {
        let mut options = spread(&both, share);
        options.misses = portfire::Misses::Copy;
        let engine = assert_agrees(name, None, &options, 0.04);
        assert_eq!((&engine.device()[..], engine.has_hardware_graph()), (&both[..], true), "{name}");
    }
}

/// Within a prompt the first card does not wait for the last.
#[test]
fn prompts_in_chunks_on_three_cards_of_two_generations() {
    On::Amd("gfx1201,gfx1100,gfx1201").test(|_| {
        let (mut options, cases) = (spread("hip:0,hip:1,hip:2", None), expected("tiny-qwen3-moe").cases);
        (options.sequences, options.step_tokens) = (3, 19);
        let engine = Engine::load(&data("tiny-qwen3-moe"), &options).unwrap();
        assert_eq!((&engine.device()[..], engine.has_hardware_graph()), ("hip:0,hip:1,hip:2", true));
        let cases = [&cases[0], &cases[1], &cases[0]];
        let replies = engine.generate_all(&cases.map(|case| &case.prompt_tokens), &exactly(8)).unwrap();
        replies.iter().zip(cases).for_each(|(reply, case)| assert_recorded(reply, case));
    });
}

#[test]
fn two_cards() {
    On::Amd("gfx1201,gfx1201").test(on_two_cards);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn an_nvidia_card_as_two() {
    On::TwinCuda.test(on_two_cards);
}

/// Seeks a cap at which the model is neither refused nor wholly on the card.
fn on_a_card_and_the_cpu(on: On) {
    for name in ["tiny-llama3", "tiny-qwen3-moe"] {
        let mut options = spread(&format!("{},cpu", on.device()), None);
        let (mut whole, mut refused) = (1 << 30, 0);
        loop {
            let cap = (whole + refused) / 2;
            assert!(cap > refused, "no cap splits {name}");
            options.gpu_memory = Some(cap);
            match Engine::load(&data(name), &options).map(|engine| engine.device()) {
                Ok(device) if device == on.device() => whole = cap,
                Ok(_) => break,
                Err(_) => refused = cap,
            }
        }
        assert_eq!(assert_agrees(name, None, &options, 0.04).device(), format!("{},cpu", on.device()));
    }
}

#[test]
fn a_card_and_the_cpu() {
    On::Amd("gfx1100").test(on_a_card_and_the_cpu);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn an_nvidia_card_and_the_cpu() {
    On::Cuda.test(on_a_card_and_the_cpu);
}

/// GPT-2 adds a tensor of its own to the stream, which must therefore stay on the first device.
#[test]
fn a_users_model_with_its_own_tensors() {
    let case = expected("gpt2").cases.remove(0);
    let mut command = On::Amd("gfx1201,gfx1201").command(example("custom_model"));
    command.args("generate --json --temperature 0 --max-tokens 2 --device hip:0,hip:1 --prompt".split(' '));
    let reply = run(command.args([&case.prompt.unwrap(), "-m", &data("gpt2")]), "").json();
    assert_eq!((&reply["device"], &reply["tokens"]), (&json!("hip:0,hip:1"), &json!(case.tokens[..2])));
}

fn generate(cards: &'static str, flags: &str) -> Ran {
    let mut command =
        On::Amd(cards).portfire(&format!("generate --json --max-tokens 1 --token-ids 1 {flags} -m"));
    run(command.arg(data("smollm2")), "")
}

#[test]
fn auto_spreads_only_when_it_must() {
    assert_eq!(generate("gfx1201,gfx1201", "").json()["device"], "hip:0");
    let ran = generate("gfx1201,gfx1201", "--gpu-memory 500MiB");
    assert_eq!(ran.json()["device"], "hip:0,hip:1");
    ran.says(&["hip:0 has layers 0 to ", " to 29 ("]);
    // A simulated link is far too slow for a split by tensors.
    assert!(!ran.err.contains("rank"), "{}", ran.err);
    let ran = generate("gfx1201", "--gpu-memory 500MiB");
    assert_eq!(ran.json()["device"], "hip:0,cpu");
    ran.says(&["cpu has layers "]);
}

#[test]
fn lists_that_cannot_work() {
    generate("gfx1201", "--device hip,hip:0").fails(&["each device once"]);
    generate("gfx1201", "--device cpu,hip").fails(&["only at the end"]);
    generate("gfx1201,gfx1201", "--device hip:0,hip:1 --gpu-memory 350MiB").fails(&[
        "hip:0, which has",
        "hip:1, which has",
        "the weights take",
        "--device hip:0,hip:1,cpu",
    ]);
}

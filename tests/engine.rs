//! What every caller gets of the one engine: threads, stops, schemas, penalties, tools and embeddings.

use std::ops::ControlFlow;

use portfire::{Completion, Engine, Error, FinishReason, Input, Message, Settings, Tool};
use portfire_formats::{DType, RawTensor};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::consistency::assert_same;
use crate::on_every_device;
use crate::support::{On, data, exactly, expected, on_cpu, run, with_setting};

const QUESTION: &str = "What is the capital of France?";
const CITY: &str = r#"{"type":"object","properties":{"city":{"enum":["Paris","Oslo"]}},"required":["city"],"additionalProperties":false}"#;

fn ask(engine: &Engine, messages: &[Message], change: impl FnOnce(&mut Settings)) -> Completion {
    let (mut settings, mut streamed) = (Settings::greedy(), String::new());
    settings.max_tokens = Some(48);
    change(&mut settings);
    let on_text = |text: &str| {
        streamed += text;
        ControlFlow::Continue(())
    };
    let reply = engine.chat(messages, &settings, on_text).unwrap();
    assert_eq!(streamed, reply.text);
    reply
}

/// The first thread waits for the second, which would never end if calls ran one at a time.
fn threads_share_an_engine(on: On) {
    let (cases, mut options) = (expected("tiny-mistral").cases, on.options());
    options.sequences = 2;
    let engine = Engine::load(&data("tiny-mistral"), &options).unwrap();
    let mut other = None;
    let meanwhile = |_: &str| {
        let (engine, prompt) = (engine.clone(), cases[1].prompt_tokens.clone());
        other.get_or_insert_with(|| std::thread::spawn(move || engine.generate(&prompt, &exactly(8))).join());
        ControlFlow::Continue(())
    };
    assert_eq!(
        engine.stream(&cases[0].prompt_tokens, &exactly(8), meanwhile).unwrap().tokens,
        cases[0].tokens
    );
    assert_eq!(other.unwrap().unwrap().unwrap().tokens, cases[1].tokens);
}

fn embeddings_stand_among_tokens(on: On) {
    let (case, mut options) = (expected("tiny-mistral").cases.remove(0), on.options());
    options.step_tokens = 48;
    let engine = Engine::load(&data("tiny-mistral"), &options).unwrap();
    let file = std::fs::read(data("tiny-mistral/model.safetensors")).unwrap();
    let table = SafeTensors::deserialize(&file).unwrap().tensor("model.embed_tokens.weight").unwrap();
    let (width, table) =
        (table.shape()[1], RawTensor::new(DType::F16, table.shape().into(), table.data().into()).to_f32());
    // Across the edge of a step, with `factor` on the last of them.
    let prompt = |factor: f32| {
        let input = |(position, &token): (usize, &u32)| {
            let row = table[token as usize * width..][..width].iter();
            let row = row.map(|value| value * if position == 69 { factor } else { 1.0 });
            if (40..70).contains(&position) { Input::Embedding(row.collect()) } else { Input::Token(token) }
        };
        case.prompt_tokens.iter().enumerate().map(input).collect::<Vec<_>>()
    };
    let [first, again, other] =
        [1.0, 1.0, -1.0].map(|factor| engine.generate_from(&prompt(factor), &exactly(8)).unwrap());
    assert_eq!(first.tokens, case.tokens);
    assert_same(&first, &on.load("tiny-mistral").generate(&case.prompt_tokens, &exactly(8)).unwrap(), 0.02);
    assert_same(&again, &first, 0.02);
    assert!(again.stats.reused >= 70 && other.stats.reused <= 69 && other.logprobs != again.logprobs);
    let refusal = engine.generate_from(&[Input::Embedding(vec![0.0; 5])], &exactly(1)).unwrap_err();
    assert!(matches!(&refusal, Error::Input(message) if message.contains("192 values, not 5")), "{refusal}");
}

on_every_device!(threads_share_an_engine, embeddings_stand_among_tokens);

/// `tests/python` and `tests/clients` ask the same of the other two callers.
#[test]
fn the_library_and_the_command_stop_and_follow_a_schema_alike() {
    let (engine, question) = (On::Cpu.load("smollm2"), [Message::user(QUESTION)]);
    let command = |flag: &str, value: &str| {
        run(
            on_cpu("generate --json --temperature 0 --max-tokens 48", "smollm2")
                .args(["--chat", QUESTION, flag, value]),
            "",
        )
        .json()
    };
    let stopped = ask(&engine, &question, |settings| settings.stop = vec!["e is P".into()]);
    assert_eq!((&*stopped.text, stopped.finish_reason), ("The capital of Franc", FinishReason::Stop));
    assert_eq!(command("--stop", "e is P")["text"], stopped.text);

    let held = ask(&engine, &question, |settings| settings.json_schema = Some(CITY.into()));
    assert_eq!(serde_json::from_str::<Value>(&held.answer).unwrap(), json!({"city": "Paris"}));
    assert_eq!(command("--json-schema", CITY)["text"], held.text);

    let penalised = ask(&engine, &question, |settings| settings.repetition_penalty = Some(100.0));
    assert!(!penalised.text.contains(" France"), "{}", penalised.text);
    assert_eq!(command("--repetition-penalty", "100")["text"], penalised.text);
}

#[test]
fn a_tool_is_called_and_its_result_goes_back() {
    let (engine, mut messages) =
        (On::Cpu.load("smollm2"), vec![Message::user("What is the weather in Oslo?")]);
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": CITY.parse::<Value>().unwrap()}}]);
    let offer = |settings: &mut Settings| settings.tools = Tool::parse_list(&tools.to_string()).unwrap();
    let reply = ask(&engine, &messages, |settings| {
        offer(settings);
        settings.must_call = true;
    });
    assert_eq!((reply.finish_reason, &*reply.calls[0].name), (FinishReason::ToolCalls, "weather"));

    let mut command = on_cpu("generate --temperature 0 --max-tokens 48 --must-call", "smollm2");
    let printed = run(command.args(["--chat", &messages[0].content, "--tools", &tools.to_string()]), "").ok();
    let want = json!({"name": "weather", "arguments": reply.calls[0].arguments.parse::<Value>().unwrap()});
    assert_eq!(printed.lines().next().unwrap().parse::<Value>().unwrap(), want);

    messages.extend([reply.message(), Message::tool(&reply.calls[0], "Sleet")]);
    let sleet = engine.encode("Sleet").unwrap();
    assert!(ask(&engine, &messages, offer).prompt_tokens.windows(sleet.len()).any(|tokens| tokens == sleet));
}

#[test]
fn reasoning_is_set_apart_and_no_stop_string_ends_it() {
    let template = "{{ messages[0].content }}<think>";
    let model = with_setting("smollm2", "tokenizer_config.json", "chat_template", json!(template));
    let engine = Engine::load(&data(model.path()), &On::Cpu.options()).unwrap();
    let reply =
        ask(&engine, &[Message::user("<think>One.</think>Yes\n<think>One.</think>Yes\n")], |settings| {
            settings.stop = vec!["One".into(), "es".into()];
        });
    assert_eq!([&reply.reasoning, &reply.answer, &reply.text], ["One.", "Y", "<think>\nOne.\n</think>\n\nY"]);
}

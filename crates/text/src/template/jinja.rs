//! Runs a template in the environment that `transformers` gives it.

use std::error::Error as _;
use std::fmt::Write as _;
use std::io;

use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value, context};

use super::{Conversation, Source, literal, methods};
use crate::named_tokens::NamedTokens;
use crate::{Error, Result};

/// Instructions that a template may run. Published ones take about a hundred for each message.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
/// Bytes that a template may write, beyond four times those of the messages.
const MAX_OWN_BYTES: usize = 16 << 20;
/// Low enough for the stack of a spawned thread.
const MAX_RECURSION: usize = 120;

/// The argument of `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

/// Checks the template's syntax.
pub fn check(source: &Source) -> Result<()> {
    let text = translate(&source.text);
    environment().template_from_str(&text).map(drop).map_err(|error| explain(source, &error))
}

pub fn render(
    source: &Source,
    tokens: &NamedTokens,
    Conversation { messages, tools, .. }: &Conversation,
    thinking: Option<bool>,
) -> Result<String> {
    let text = translate(&source.text);
    let mut environment = environment();
    environment.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * (messages.len() + tools.len()) as u64));
    // Templates ask whether it `is defined`, which a none would be.
    let enable_thinking = thinking.map_or(Value::UNDEFINED, Value::from);
    let variables = context! {
        messages, enable_thinking, add_generation_prompt => true, tools => Some(tools).filter(|tools| !tools.is_empty()), documents => (),
        ..Value::from_serialize(tokens)
    };
    let message_bytes: usize = messages.iter().chain(tools).map(|part| part.to_string().len()).sum();
    let mut output = Bounded { bytes: Vec::new(), limit: MAX_OWN_BYTES + 4 * message_bytes };
    environment
        .template_from_str(&text)
        .and_then(|template| template.render_captured_to(variables, &mut output).map(drop))
        .map_err(|error| explain(source, &error))?;
    Ok(String::from_utf8_lossy(&output.bytes).into_owned())
}

fn environment<'source>() -> Environment<'source> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_recursion_limit(MAX_RECURSION);
    environment.set_unknown_method_callback(methods::call);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", literal::tojson);

    // Where MiniJinja and Python's Jinja differ.
    environment.set_formatter(|output, _, value| Ok(output.write_str(&literal::str(value)?)?));
    environment.add_filter("string", literal::str);
    environment.add_filter("length", |value: &Value| {
        if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::String)
    });
    environment
}

/// Python's Jinja reads any line ending as `\n`. `{% generation %}` marks text for training, and to
/// rendering is a mere scope, as `{% with %}` is.
fn translate(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let parts = text.split("{%").enumerate().map(|(index, part)| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") if index > 0 => part.replacen("generation", "with", 1),
            _ => part.into(),
        }
    });
    parts.collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: String) -> std::result::Result<(), minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| {
        minijinja::Error::new(ErrorKind::InvalidOperation, format!("bad date format {format:?}"))
    })?;
    Ok(text)
}

fn explain(source: &Source, error: &minijinja::Error) -> Error {
    if let Some(Raised(message)) = error.source().and_then(|cause| cause.downcast_ref()) {
        return Error::Conversation(message.clone());
    }
    let reason = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it runs for too long".into(),
        (ErrorKind::WriteFailure, _) => format!("it writes more than {} MiB", MAX_OWN_BYTES >> 20),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    source.error(match error.line() {
        Some(line) => format!("{reason} (line {line})"),
        None => reason,
    })
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

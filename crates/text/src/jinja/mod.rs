//! Runs a template in the environment that `transformers` gives it, within limits on time and memory.

mod budget;
mod filters;
mod literal;
mod methods;
mod operators;
mod program;
mod values;

use std::error::Error as _;
use std::fmt::Write as _;
use std::sync::Arc;

use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use budget::Budget;
use program::Program;
use values::BigInteger;
pub use values::{list, map, read_json};

/// Instructions that a template may run. Published ones take a few hundred for each message.
const FUEL: usize = 2_000_000;
const FUEL_PER_MESSAGE: usize = 40_000;
const FUEL_PER_BYTE: usize = 16;
/// Low enough for the stack of a spawned thread.
const MAX_RECURSION: usize = 120;

type Result<T> = std::result::Result<T, Error>;

pub enum Failure {
    /// The argument of `raise_exception`.
    Raised(String),
    Fault(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

/// Checks the template's syntax.
pub fn check(source: &str) -> std::result::Result<(), Failure> {
    Ok(Program::compile(&program::translate(source)?).map(drop)?)
}

pub fn render(source: &str, variables: Value) -> std::result::Result<String, Failure> {
    let (source, bytes) = (program::translate(source)?, values::size(&variables));
    let messages = variables.get_attr("messages")?.len().unwrap_or(0);
    let mut environment = environment(&Arc::new(Budget::for_input(bytes)));
    environment.set_fuel(Some((FUEL + FUEL_PER_MESSAGE * messages + FUEL_PER_BYTE * bytes) as u64));
    Ok(Program::compile(&source)?.run(&environment, variables)?)
}

fn environment<'source>(budget: &Arc<Budget>) -> Environment<'source> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_recursion_limit(MAX_RECURSION);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    filters::add_to(&mut environment, budget);
    operators::add_to(&mut environment, budget);

    let own = budget.clone();
    environment.set_unknown_method_callback(move |state, value, method, args| {
        methods::call(state, &own, value, method, args)
    });
    let own = budget.clone();
    environment.set_formatter(move |output, _, value| {
        let text = literal::str(value, &own)?;
        own.spend(text.len())?;
        Ok(output.write_str(&text)?)
    });
    let own = budget.clone();
    environment.add_function("namespace", move |Rest(args): Rest<Value>| {
        minijinja::functions::namespace(args.first().map(|fields| own.admit_inner(fields)).transpose()?)
    });

    // Python's Jinja lacks these, and they would write out a value with no regard to the budget.
    environment.remove_global("debug");
    environment.remove_filter("pprint");
    environment.remove_test("startingwith");
    environment.remove_test("endingwith");

    // Where MiniJinja and Python's Jinja differ.
    let is_big = |value: &Value| value.downcast_object_ref::<BigInteger>().is_some();
    environment.add_test("number", move |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool) || is_big(value)
    });
    environment.add_test("integer", move |value: &Value| value.is_integer() || is_big(value));
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::String)
    });
    environment
}

fn raise_exception(message: &str) -> Result<()> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(crate::marked::unmask(message))))
}

fn strftime_now(format: &str) -> Result<String> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if let Some(Raised(message)) = error.source().and_then(|cause| cause.downcast_ref()) {
            return Self::Raised(message.clone());
        }
        let reason = match (error.kind(), error.detail()) {
            (ErrorKind::OutOfFuel, _) => "it runs for too long".into(),
            (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
            (kind, Some(detail)) => format!("{kind}: {detail}"),
            (kind, None) => kind.to_string(),
        };
        Self::Fault(match error.line() {
            Some(line) => format!("{reason} (line {line})"),
            None => reason,
        })
    }
}

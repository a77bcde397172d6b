//! MiniJinja's filters, each held to the budget.

use std::sync::Arc;

use minijinja::value::{Kwargs, Rest};
use minijinja::{Environment, State, Value, filters};

use super::budget::is_namespace;
use super::operators::as_spelt_in;
use super::values::{BYTES_PER_VALUE, size};
use super::{Budget, Result, invalid, literal};
use crate::marked::{is_mask, mask, unmask};

macro_rules! built_in {
    ($($name:ident)*) => { vec![$((stringify!($name), Value::from_function(filters::$name))),*] };
}

/// Those that take any value for its text.
const OF_TEXT: [&str; 12] = [
    "capitalize",
    "e",
    "escape",
    "format",
    "indent",
    "lower",
    "replace",
    "safe",
    "string",
    "title",
    "trim",
    "upper",
];

pub fn add_to(environment: &mut Environment, budget: &Arc<Budget>) {
    // The others give back a number or an existing value.
    let mut all = built_in!(
        batch capitalize chain dictsort format groupby indent items join lines list lower map reject rejectattr
        replace reverse safe select selectattr slice sort split title trim unique upper zip
    );
    let own = budget.clone();
    let tojson = move |value: &Value, ascii: Option<Value>, options: Kwargs| {
        literal::tojson(value, ascii, options, &own)
    };
    all.push(("tojson", Value::from_function(tojson)));
    all.push(("string", Value::from_function(|text: Value| text)));
    all.extend(["e", "escape"].map(|name| (name, Value::from_function(escape))));
    for (name, filter) in all {
        let own = budget.clone();
        environment.add_filter(name, move |state: &State, Rest(args): Rest<Value>| {
            own.admit(&filter.call(state, &prepare(name, args, &own)?)?)
        });
    }
    environment.add_filter(
        "length",
        |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) },
    );
}

fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    mask(&entities.iter().fold(unmask(text), |text, &(sign, entity)| text.replace(sign, entity)))
}

/// The arguments of a filter, or a method's with its object first, once the result is known to fit.
pub fn prepare(name: &str, mut args: Vec<Value>, budget: &Budget) -> Result<Vec<Value>> {
    if args.iter().any(is_namespace) {
        return Err(invalid(format!("`{name}` cannot take a namespace")));
    }
    let Some((subject, others)) = args.split_first_mut() else { return Ok(args) };
    if OF_TEXT.contains(&name) && subject.as_str().is_none() {
        *subject = literal::str(subject, budget)?.into();
    }
    if let (Some(text), Some(first)) = (subject.as_str(), others.first_mut()) {
        *first = match (name, first.as_str()) {
            ("format" | "join", _) => first.clone(),
            ("strip" | "lstrip" | "rstrip" | "trim", Some(set)) => (mask(set) + set).into(),
            ("startswith" | "endswith", _) => both_spellings(first)?,
            _ => as_spelt_in(text, first),
        };
        // Where the text has both spellings, one search must find them all.
        if let ("count" | "replace" | "split", Some(masked)) = (name, first.as_str())
            && masked.contains(is_mask)
        {
            *subject = text.replace(&unmask(masked), masked).into();
        }
    }
    budget.allow(growth(name, subject, others))?;
    Ok(args)
}

fn both_spellings(affixes: &Value) -> Result<Value> {
    let affixes =
        if affixes.as_str().is_some() { vec![affixes.clone()] } else { affixes.try_iter()?.collect() };
    let masked = affixes.iter().filter_map(Value::as_str).map(|affix| Value::from(mask(affix)));
    Ok(affixes.iter().cloned().chain(masked).collect())
}

/// The most bytes that the result may have, beyond a small multiple of the arguments'.
fn growth(name: &str, subject: &Value, others: &[Value]) -> usize {
    let text = subject.as_str().unwrap_or_default();
    let named = others.last().filter(|last| last.is_kwargs());
    let named = named.and_then(|named| named.as_object()?.try_iter_pairs()).into_iter().flatten();
    let others: Vec<Value> = others.iter().cloned().chain(named.map(|(_, value)| value)).collect();
    let largest = |measure: fn(&Value) -> usize| others.iter().map(measure).max().unwrap_or(0);
    let (longest, number) = (largest(size), largest(|other| other.as_usize().unwrap_or(0)));
    let needles = || match others.first().and_then(Value::as_str) {
        Some(needle) => text.matches(needle).count(),
        None => text.matches(char::is_whitespace).count(),
    };
    let (count, each) = match name {
        "replace" if others.first().and_then(Value::as_str).is_none() => (text.len() + 1, longest),
        "replace" => (needles(), longest),
        "join" => (subject.len().unwrap_or(0), longest),
        "indent" => (text.matches('\n').count() + 1, number),
        "format" => {
            let widths =
                text.split(|sign: char| !sign.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
            (text.matches(['{', '%']).count(), widths.fold(longest, usize::max))
        }
        "split" | "rsplit" => (needles(), BYTES_PER_VALUE),
        "lines" | "splitlines" => (text.matches('\n').count(), BYTES_PER_VALUE),
        "batch" | "slice" => (number.saturating_add(subject.len().unwrap_or(0)), 4 * BYTES_PER_VALUE),
        "groupby" | "list" | "map" | "reject" | "rejectattr" | "select" | "selectattr" | "sort"
        | "unique" => (text.len(), BYTES_PER_VALUE),
        _ => (0, 0),
    };
    count.saturating_mul(each)
}

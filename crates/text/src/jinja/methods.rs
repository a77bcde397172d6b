//! The Python string methods that MiniJinja's `pycompat` lacks, or answers in bytes, not characters.

use minijinja::value::from_args;
use minijinja::{State, Value};
use minijinja_contrib::pycompat;

use super::{Budget, Result, filters, invalid};

pub fn call(state: &State, budget: &Budget, value: &Value, method: &str, args: &[Value]) -> Result<Value> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, method, args);
    };
    if let ("join", [items]) = (method, args) {
        return state.apply_filter("join", &[items.clone(), value.clone()]);
    }
    let args = &filters::prepare(method, [std::slice::from_ref(value), args].concat(), budget)?[1..];
    let argument = || from_args(args).map(|(argument,): (&str,)| argument);
    let position = |offset: Option<usize>| offset.map(|offset| text[..offset].chars().count() as i64);
    let absent = || invalid("substring not found");
    Ok(match method {
        "find" => position(text.find(argument()?)).unwrap_or(-1).into(),
        "rfind" => position(text.rfind(argument()?)).unwrap_or(-1).into(),
        "index" => position(text.find(argument()?)).ok_or_else(absent)?.into(),
        "rindex" => position(text.rfind(argument()?)).ok_or_else(absent)?.into(),
        "count" => text.matches(argument()?).count().into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => match text.split_once(argument()?) {
            Some((before, after)) => Value::from_iter([before, argument()?, after]),
            None => Value::from_iter([text, "", ""]),
        },
        "rpartition" => match text.rsplit_once(argument()?) {
            Some((before, after)) => Value::from_iter([before, argument()?, after]),
            None => Value::from_iter(["", "", text]),
        },
        "rsplit" => {
            let (separator, splits): (&str, Option<i64>) = from_args(args)?;
            let parts = splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |n| n + 1);
            text.rsplitn(parts, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => pycompat::unknown_method_callback(state, value, method, args)?,
    })
}

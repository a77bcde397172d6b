//! What `program` puts in the place of MiniJinja's operators. Comparisons see through masks.

use std::sync::Arc;

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

use super::{Budget, Result, invalid, literal, values};
use crate::marked::{BRACKETS, characters, is_mask, mask, unmask};

pub fn add_to(environment: &mut Environment, budget: &Arc<Budget>) {
    let own = budget.clone();
    environment.add_filter("admit", move |value: &Value| own.admit(value));
    let own = budget.clone();
    environment.add_filter("admit_inner", move |value: &Value| own.admit_inner(value));
    let own = budget.clone();
    environment.add_filter("spend", move |bytes: usize| own.spend(bytes));
    let own = budget.clone();
    environment.add_filter("factors", move |left: &Value, right: &Value| -> Result<Vec<Value>> {
        let factors = vec![own.admit_inner(left)?, own.admit_inner(right)?];
        let count = left.as_usize().or(right.as_usize()).unwrap_or(0);
        own.allow(count.saturating_mul(factors.iter().map(values::size).sum())).map(|()| factors)
    });
    let own = budget.clone();
    environment.add_filter("~", move |left: &Value, right: &Value| {
        own.admit(&[literal::str(left, &own)?, literal::str(right, &own)?].concat().into())
    });

    environment.add_filter("in", is_in);
    environment.add_test("in", is_in);
    environment.add_filter("==", is_equal);
    for name in ["==", "eq", "equalto"] {
        environment.add_test(name, is_equal);
    }
    for name in ["!=", "ne"] {
        environment.add_test(name, |left: &Value, right: &Value| !is_equal(left, right));
    }
}

/// `needle` as `text` spells it: masked, if the text is from outside.
pub fn as_spelt_in(text: &str, needle: &Value) -> Value {
    let has_brackets = |needle: &&str| needle.contains(BRACKETS) || needle.contains(is_mask);
    let Some(plain) = needle.as_str().filter(has_brackets).map(unmask) else { return needle.clone() };
    let spelling = [mask(&plain), plain].into_iter().find(|spelling| text.contains(spelling));
    spelling.map_or_else(|| needle.clone(), Value::from)
}

fn is_equal(left: &Value, right: &Value) -> bool {
    let plain = |text| characters(text).map(|(character, _)| character);
    match (left.as_str(), right.as_str()) {
        (Some(left), Some(right)) => left == right || plain(left).eq(plain(right)),
        _ => left == right,
    }
}

fn is_in(item: &Value, whole: &Value) -> Result<bool> {
    if let Some(text) = whole.as_str() {
        let needle = as_spelt_in(text, item);
        return Ok(text.contains(needle.as_str().ok_or_else(|| invalid("only a string can be in a string"))?));
    }
    match whole.kind() {
        ValueKind::Map => Ok(whole.as_object().is_some_and(|map| map.get_value(item).is_some())),
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Undefined => {
            Ok(whole.try_iter()?.any(|other| is_equal(item, &other)))
        }
        kind => Err(invalid(format!("nothing can be in a value of type {kind}"))),
    }
}

//! Values of our own: containers that know their size, and integers of any length.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};

use super::{Result, invalid};

pub const BYTES_PER_VALUE: usize = size_of::<Value>();
/// A little more than a request's JSON may have.
const MAX_DEPTH: usize = 140;

#[derive(Debug)]
pub struct Container {
    items: Value,
    /// Counts a part as often as it occurs, as writing it out would.
    size: usize,
    depth: usize,
}

/// One that MiniJinja's 128 bits cannot hold. It can be written, but not computed with.
#[derive(Debug)]
pub struct BigInteger(String);

/// About the bytes of its text. Only a template's own constants are neither strings nor our containers.
pub fn size(value: &Value) -> usize {
    match (value.as_str(), value.downcast_object_ref::<Container>(), value.downcast_object_ref()) {
        (Some(text), ..) => text.len(),
        (_, Some(container), _) => container.size,
        (.., Some(BigInteger(digits))) => digits.len(),
        _ => BYTES_PER_VALUE * value.len().unwrap_or(0),
    }
}

pub fn list(items: Vec<Value>) -> Result<Value> {
    Container::list(items).map(Value::from_object)
}

pub fn map<'key>(entries: impl IntoIterator<Item = (&'key str, Value)>) -> Result<Value> {
    Container::map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
        .map(Value::from_object)
}

impl Container {
    pub fn list(items: Vec<Value>) -> Result<Self> {
        let (size, depth) = measure(items.iter())?;
        Ok(Self { items: items.into(), size, depth })
    }

    pub fn map(entries: Vec<(Value, Value)>) -> Result<Self> {
        let (size, depth) = measure(entries.iter().flat_map(|(key, value)| [key, value]))?;
        Ok(Self { items: entries.into_iter().collect(), size, depth })
    }

    /// The memory that it takes without its parts.
    pub fn own_bytes(&self) -> usize {
        let per_item = if self.items.kind() == ValueKind::Map { 4 } else { 1 };
        BYTES_PER_VALUE * (8 + per_item * self.items.len().unwrap_or(0))
    }
}

fn measure<'a>(parts: impl Iterator<Item = &'a Value>) -> Result<(usize, usize)> {
    let (mut bytes, mut depth) = (BYTES_PER_VALUE, 0);
    for part in parts {
        bytes += BYTES_PER_VALUE + size(part);
        depth = depth.max(part.downcast_object_ref::<Container>().map_or(0, |inner| inner.depth));
    }
    check_depth(depth).map(|()| (bytes, depth + 1))
}

fn check_depth(depth: usize) -> Result<()> {
    if depth < MAX_DEPTH {
        Ok(())
    } else {
        Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")))
    }
}

impl Object for Container {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.items.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.items.as_object().map_or(Enumerator::Empty, |items| items.enumerate())
    }
}

impl Object for BigInteger {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Well-formed JSON, with each string passed through `string`. `serde_json` would round long integers.
pub fn read_json(mut json: &str, string: &dyn Fn(&str) -> Value) -> Result<Value> {
    read_value(&mut json, string, 0)?.ok_or_else(malformed)
}

/// `None` at the end of a list or an object.
fn read_value(rest: &mut &str, string: &dyn Fn(&str) -> Value, depth: usize) -> Result<Option<Value>> {
    check_depth(depth)?;
    let text = rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
    let first = text.chars().next().ok_or_else(malformed)?;
    *rest = &text[first.len_utf8()..];
    let mut next = || read_value(rest, string, depth + 1);
    Ok(Some(match first {
        ']' | '}' => return Ok(None),
        '[' => list(std::iter::from_fn(|| next().transpose()).collect::<Result<_>>()?)?,
        '{' => {
            let mut entries = Vec::new();
            while let Some(key) = next()? {
                entries.push((key, next()?.ok_or_else(malformed)?));
            }
            Value::from_object(Container::map(entries)?)
        }
        '"' => {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
            let read = strings.next().and_then(|read| read.ok()).ok_or_else(malformed)?;
            *rest = &text[strings.byte_offset()..];
            string(&read)
        }
        _ => {
            let end = text.find([' ', '\t', '\r', '\n', ',', ']', '}']).unwrap_or(text.len());
            *rest = &text[end..];
            read_word(&text[..end])?
        }
    }))
}

fn read_word(word: &str) -> Result<Value> {
    Ok(match word {
        "null" => ().into(),
        "true" | "false" => (word == "true").into(),
        _ if word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) => {
            let small =
                word.parse::<i64>().map(Value::from).or_else(|_| word.parse::<i128>().map(Value::from));
            small.unwrap_or_else(|_| Value::from_object(BigInteger(word.into())))
        }
        _ => word.parse::<f64>().map_err(|_| malformed())?.into(),
    })
}

fn malformed() -> minijinja::Error {
    invalid("a tool or a call is not JSON")
}

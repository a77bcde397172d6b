//! Values written as Python writes them, since the model has seen that spacing and those quotes.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::{Kwargs, ValueKind};

use super::{Budget, Result, invalid};
use crate::marked;

const MAX_INDENT: usize = 64;

struct Writer<'a> {
    text: String,
    budget: &'a Budget,
    /// Python's `repr` if not.
    json: bool,
    ascii_only: bool,
    sort_keys: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

/// Python's `str`.
pub fn str<'a>(value: &'a Value, budget: &Budget) -> Result<Cow<'a, str>> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None => Ok(Writer::new(budget).finish(value)?.into()),
    }
}

/// Python's `json.dumps`, with the arguments that `transformers` passes on.
pub fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
    budget: &Budget,
) -> Result<String> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => match usize::try_from(width)? {
            width @ ..=MAX_INDENT => Some(" ".repeat(width)),
            width => return Err(invalid(format!("an indent of {width} is more than {MAX_INDENT}"))),
        },
        None => None,
    };
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("separators must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ascii_only = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    Writer { json: true, ascii_only, sort_keys, indent, after_item, after_key, ..Writer::new(budget) }
        .finish(value)
}

impl<'a> Writer<'a> {
    fn new(budget: &'a Budget) -> Self {
        let (text, after_item, after_key) = (String::new(), ", ".into(), ": ".into());
        Self {
            text,
            budget,
            json: false,
            ascii_only: false,
            sort_keys: false,
            indent: None,
            after_item,
            after_key,
        }
    }

    fn finish(mut self, value: &Value) -> Result<String> {
        self.write(value, 0).map(|()| self.text)
    }

    fn write(&mut self, value: &Value, depth: usize) -> Result<()> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_container(value, depth)?,
            ValueKind::String => self.quote(value.as_str().unwrap_or_default()),
            ValueKind::Undefined if self.json => return Err(invalid("an undefined value has no JSON form")),
            ValueKind::None if self.json => self.text += "null",
            ValueKind::Bool if self.json => self.text += &value.is_true().to_string(),
            ValueKind::Number if !value.is_integer() => self.text += &float(value.clone().try_into()?),
            _ => self.text += &value.to_string(),
        }
        self.budget.allow(self.text.len())
    }

    fn write_container(&mut self, value: &Value, depth: usize) -> Result<()> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort_by_cached_key(|key| {
                key.as_str().map_or_else(|| key.clone(), |key| marked::unmask(key).into())
            });
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            self.text += if index == 0 { "" } else { &self.after_item };
            self.break_line(depth + 1)?;
            if is_map && self.json {
                self.quote(&item.to_string());
            } else {
                self.write(item, depth + 1)?;
            }
            if is_map {
                self.text += &self.after_key;
                self.write(&value.get_item(item)?, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth)?;
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&mut self, depth: usize) -> Result<()> {
        if let Some(indent) = &self.indent {
            self.budget.allow(self.text.len() + depth * indent.len())?;
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
        Ok(())
    }

    fn quote(&mut self, text: &str) {
        let quote = if self.json || (text.contains('\'') && !text.contains('"')) { '"' } else { '\'' };
        let out = &mut self.text;
        out.push(quote);
        for (character, is_masked) in marked::characters(text) {
            match character {
                '\n' | '\r' | '\t' | '\\' => out.extend(character.escape_default()),
                _ if character == quote => out.extend(['\\', quote]),
                '\0'..' ' | '\u{7f}'..='\u{a0}' if !self.json => {
                    *out += &format!("\\x{:02x}", u32::from(character))
                }
                '\u{8}' => *out += "\\b",
                '\u{c}' => *out += "\\f",
                _ if character < ' ' || (self.ascii_only && character > '~') => {
                    out.extend(
                        character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")),
                    );
                }
                _ => marked::push(out, character, is_masked),
            }
        }
        out.push(quote);
    }
}

/// Rust's `Debug` turns to an exponent where Python does, but gives it neither a sign nor two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

//! Values written as Python writes them, since the model has seen that spacing and those quotes.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

struct Style {
    /// Python's `repr` if not.
    json: bool,
    ascii_only: bool,
    sort_keys: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

/// Python's `str`.
pub fn str(value: &Value) -> Result<String, Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        return Ok(value.to_string());
    }
    let (after_item, after_key) = (", ".into(), ": ".into());
    Style { json: false, ascii_only: false, sort_keys: false, indent: None, after_item, after_key }
        .write(value, 0)
}

/// Python's `json.dumps`, with the arguments that `transformers` passes on.
pub fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => match usize::try_from(width)? {
            width @ ..=MAX_INDENT => Some(" ".repeat(width)),
            width => return Err(invalid(format!("an indent of {width} is more than {MAX_INDENT}"))),
        },
        None => None,
    };
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("separators must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ascii_only = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    Style { json: true, ascii_only, sort_keys, indent, after_item, after_key }.write(value, 0)
}

fn invalid(reason: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason)
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep"))),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                Ok(format!("[{}]", self.lay_out(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    let name =
                        if self.json { self.quote(&key.to_string()) } else { self.write(key, depth + 1)? };
                    Ok([name, self.write(&value.get_item(key)?, depth + 1)?].join(&self.after_key))
                });
                Ok(format!("{{{}}}", self.lay_out(entries.collect::<Result<_, Error>>()?, depth)))
            }
            ValueKind::String => Ok(self.quote(&value.to_string())),
            ValueKind::Undefined if self.json => Err(invalid("an undefined value has no JSON form".into())),
            ValueKind::None if self.json => Ok("null".into()),
            ValueKind::Bool if self.json => Ok(value.is_true().to_string()),
            _ => Ok(value.to_string()),
        }
    }

    fn lay_out(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let (outer, inner) = (indent.repeat(depth), indent.repeat(depth + 1));
                format!("\n{inner}{}\n{outer}", items.join(&format!("{}\n{inner}", self.after_item)))
            }
            _ => items.join(&self.after_item),
        }
    }

    fn quote(&self, text: &str) -> String {
        let quote = if self.json || (text.contains('\'') && !text.contains('"')) { '"' } else { '\'' };
        let escape = |character: char| match character {
            '\n' | '\r' | '\t' | '\\' => character.escape_default().to_string(),
            _ if character == quote => format!("\\{quote}"),
            '\0'..' ' | '\u{7f}'..='\u{a0}' if !self.json => format!("\\x{:02x}", u32::from(character)),
            '\u{8}' => "\\b".into(),
            '\u{c}' => "\\f".into(),
            _ if character < ' ' || (self.ascii_only && character > '~') => {
                character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
            }
            _ => character.to_string(),
        };
        format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
    }
}

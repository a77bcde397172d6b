//! Calls as Gemma 4 writes them: `call:f{a:1,b:<|"|>text<|"|>}`. That is JSON, but keys have no quotes, and strings
//! have a token for theirs and no escapes. Masks have plain JSON written, so that is read too.

use serde_json::json;

use crate::{Call, RawJson, new_id};

pub const CALL: &str = "call:";
pub const QUOTE: &str = r#"<|"|>"#;

/// The call with which `text` begins, and the rest.
pub fn read(text: &str) -> Option<(Call, &str)> {
    let text = text.strip_prefix(CALL)?;
    let (name, mut rest) = text.split_at(text.find('{')?);
    let (mut arguments, mut depth) = (String::new(), 0usize);
    while depth > 0 || arguments.is_empty() {
        let (lexeme, after) = lexeme(rest.trim_start())?;
        match &*lexeme {
            "{" | "[" => depth += 1,
            "}" | "]" => depth -= 1,
            _ => {}
        }
        arguments += &lexeme;
        rest = after;
    }
    let is_name = !name.is_empty() && !name.contains(|letter: char| letter.is_whitespace() || letter == '<');
    let arguments = RawJson::parse(&arguments).ok().filter(|_| is_name)?;
    Some((Call { id: new_id("call_"), name: name.into(), arguments }, rest))
}

/// The first lexeme as JSON has it, and the rest.
fn lexeme(text: &str) -> Option<(String, &str)> {
    if let Some(inside) = text.strip_prefix(QUOTE) {
        return inside.split_once(QUOTE).map(|(string, rest)| (json!(string).to_string(), rest));
    }
    if text.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
        return Some((json!(strings.next()?.ok()?).to_string(), &text[strings.byte_offset()..]));
    }
    let (word, rest) = text.split_at(text.find(['{', '}', '[', ']', ',', ':'])?);
    Some(match word.trim_end() {
        "" => (rest[..1].into(), &rest[1..]),
        key if rest.starts_with(':') => (json!(key).to_string(), rest),
        // The template prints it as Python does.
        "None" => ("null".into(), rest),
        value => (value.into(), rest),
    })
}

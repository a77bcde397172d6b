//! JSON that is kept as text where a `Value` would round its numbers.

use std::fmt;

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// The most that `serde_json` reads into a `Value`.
const MAX_DEPTH: usize = 127;
/// `serde_json` takes an object with this key for the JSON that is spelt in its value.
const RESERVED_KEY: &str = r#""$serde_json::private::RawValue""#;

/// Compact JSON with every number as it was written. Reading it as a `Value` cannot fail.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct RawJson(Box<RawValue>);

impl RawJson {
    pub fn new(json: &RawValue) -> serde_json::Result<Self> {
        let refuse = <serde_json::Error as de::Error>::custom;
        let (mut compact, mut depth) = (String::new(), 0);
        for lexeme in lexemes(json.get()) {
            match lexeme.as_bytes()[0] {
                b'"' if lexeme.contains('\\') => {
                    compact += &serde_json::to_string(&serde_json::from_str::<String>(lexeme)?)?;
                    continue;
                }
                b'[' | b'{' if depth == MAX_DEPTH => {
                    return Err(refuse(format!("it is nested more than {MAX_DEPTH} deep")));
                }
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                b':' if compact.ends_with(RESERVED_KEY) => {
                    return Err(refuse(format!("the key {RESERVED_KEY} is reserved")));
                }
                _ if is_number(lexeme) => drop(serde_json::from_str::<f64>(lexeme)?),
                _ => {}
            }
            compact += lexeme;
        }
        RawValue::from_string(compact).map(Self)
    }

    pub fn parse(text: &str) -> serde_json::Result<Self> {
        Self::new(serde_json::from_str(text)?)
    }

    pub fn get(&self) -> &str {
        self.0.get()
    }

    pub fn is_object(&self) -> bool {
        self.get().starts_with('{')
    }

    /// Its text, if it is a string.
    pub fn string(&self) -> Option<String> {
        self.get().starts_with('"').then(|| serde_json::from_str(self.get()).ok())?
    }
}

impl From<Value> for RawJson {
    fn from(value: Value) -> Self {
        Self(serde_json::value::to_raw_value(&value).expect("a value's keys are strings"))
    }
}

impl PartialEq for RawJson {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl fmt::Display for RawJson {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.get())
    }
}

impl<'de> Deserialize<'de> for RawJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&Box::<RawValue>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Each string, number, word and mark of punctuation. `text` need not be well formed.
pub fn lexemes(mut text: &str) -> impl Iterator<Item = &str> {
    let is_mark = |byte: u8| matches!(byte, b'[' | b']' | b'{' | b'}' | b',' | b':');
    std::iter::from_fn(move || {
        text = text.trim_ascii_start();
        let length = match *text.as_bytes().first()? {
            b'"' => string_length(text),
            byte if is_mark(byte) => 1,
            _ => text.bytes().take_while(|&byte| !is_mark(byte) && !byte.is_ascii_whitespace()).count(),
        };
        let lexeme;
        (lexeme, text) = text.split_at(length);
        Some(lexeme)
    })
}

fn string_length(text: &str) -> usize {
    let is_escaped =
        |quote: usize| text[..quote].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
    let mut quotes = text.match_indices('"').skip(1).map(|(at, _)| at);
    quotes.find(|&quote| !is_escaped(quote)).map_or(text.len(), |quote| quote + 1)
}

pub fn is_number(lexeme: &str) -> bool {
    matches!(lexeme.as_bytes()[0], b'-' | b'0'..=b'9')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let text = r#"[a é"\\:,\[\]{}\n]{0,6}"#;
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            text.prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn text_is_compacted_as_its_tree_is(value in values()) {
            let text = format!("{value:#}").replace('é', r"\u00e9");
            prop_assert_eq!(RawJson::parse(&text).unwrap().to_string(), value.to_string());
        }

        #[test]
        fn any_text_parts_into_lexemes(text in r#"[a1é"\\:,\[\]{}]{0,12}"#) {
            prop_assert_eq!(lexemes(&text).collect::<String>(), &*text);
        }
    }

    #[test]
    fn what_no_value_could_hold_is_refused() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        serde_json::from_str::<Value>(RawJson::parse(&nested(MAX_DEPTH)).unwrap().get()).unwrap();
        let reserved = format!(r#"{{{}: "["}}"#, RESERVED_KEY.replace('$', r"\u0024"));
        for text in [&nested(MAX_DEPTH + 1), "[1e999]", r#"["\ud800"]"#, &reserved] {
            assert!(serde_json::from_str::<Value>(text).is_err() && RawJson::parse(text).is_err(), "{text}");
        }
    }
}

//! JSON that is measured before it is built.

use std::fmt;
use std::marker::PhantomData;

use portfire_chat::json::{is_number, lexemes};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserializer, SeqAccess, Visitor};

/// The values at every depth, or `None` once they pass `most`. Numbers in the outer object's field `free` do not count.
pub fn count_values(text: &str, most: usize, free: Option<&str>) -> Option<usize> {
    let (mut count, mut depth, mut previous, mut is_free) = (0usize, 0usize, "", false);
    for lexeme in lexemes(text) {
        match lexeme.as_bytes()[0] {
            b'[' | b'{' => (count, depth) = (count + 1, depth + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => {}
            // What came before was a key.
            b':' => {
                count = count.saturating_sub(1);
                is_free = if depth == 1 { Some(previous.trim_matches('"')) == free } else { is_free };
            }
            _ => count += usize::from(!(is_free && is_number(lexeme))),
        }
        if count > most {
            return None;
        }
        previous = lexeme;
    }
    Some(count)
}

/// An untagged enum would first copy all of it into a tree, and lose both long numbers and the path of a fault.
pub enum TextOrList<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TextOrList<T> {
    pub fn into_list(self, from_text: impl FnOnce(String) -> T) -> Vec<T> {
        match self {
            Self::Text(text) => vec![from_text(text)],
            Self::List(list) => list,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOrList<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOrList::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(TextOrList::List)
            }
        }

        deserializer.deserialize_any(Either(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    /// Each with the number of values in it.
    fn trees() -> impl Strategy<Value = (Value, usize)> {
        let leaf = r#"[a1"\\:,\[\]{}]{0,6}"#.prop_map(|text| (Value::from(text), 1));
        leaf.prop_recursive(4, 32, 4, |inner| {
            (prop::collection::vec(inner, 0..4), any::<bool>()).prop_map(|(items, is_list)| {
                let (items, sizes): (Vec<Value>, Vec<usize>) = items.into_iter().unzip();
                let keys = (0..).map(|key| format!("{key}:"));
                (
                    if is_list { items.into() } else { keys.zip(items).collect() },
                    1 + sizes.iter().sum::<usize>(),
                )
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn text_is_counted_as_its_tree_is((value, size) in trees()) {
            let text = format!("{value:#}");
            prop_assert_eq!([size, size - 1].map(|most| count_values(&text, most, None)), [Some(size), None]);
        }
    }

    #[test]
    fn only_the_outer_fields_numbers_are_free() {
        let text = r#"{"prompt": [[1, 2], "a"], "b": {"prompt": [3]}}"#;
        assert_eq!([Some("prompt"), None].map(|free| count_values(text, 99, free)), [Some(7), Some(9)]);
    }
}

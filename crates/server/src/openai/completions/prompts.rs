//! The four shapes of `prompt`, read straight into their lists: a body may hold millions of token ids.

use std::fmt;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Error, SeqAccess, Unexpected, Visitor};

/// One of the two is empty.
#[derive(Default)]
pub struct Prompts {
    pub texts: Vec<String>,
    pub token_lists: Vec<Vec<u32>>,
}

#[derive(Default)]
struct Gathered {
    prompts: Prompts,
    /// Ids that are the outer list's own items.
    tokens: Vec<u32>,
    is_in_list: bool,
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut gathered = Gathered::default();
        deserializer.deserialize_any(&mut gathered)?;
        let Gathered { mut prompts, tokens, .. } = gathered;
        match [prompts.texts.len(), prompts.token_lists.len(), tokens.len()] {
            [_, 0, 0] | [0, _, 0] => {}
            [0, 0, _] => prompts.token_lists.push(tokens),
            _ => {
                return Err(Error::custom("its items must be all texts, all token ids or all lists of them"));
            }
        }
        Ok(prompts)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Gathered {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Gathered {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("text, token ids, or a list of either")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.prompts.texts.push(text.into());
        Ok(())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        let token = u32::try_from(number).ok().filter(|_| self.is_in_list);
        let token = token.ok_or_else(|| E::invalid_value(Unexpected::Unsigned(number), &self))?;
        self.tokens.push(token);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if std::mem::replace(&mut self.is_in_list, true) {
            self.prompts.token_lists.push(Vec::deserialize(SeqAccessDeserializer::new(items))?);
        } else {
            while items.next_element_seed(&mut *self)?.is_some() {}
        }
        Ok(())
    }
}

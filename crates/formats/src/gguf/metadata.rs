//! The keys and values at the head of a GGUF file.

use std::collections::BTreeMap;
use std::fmt;

/// Each getter gives `None` for a key that is missing or holds another kind of value.
#[derive(Clone, Default)]
pub struct Metadata(pub(crate) BTreeMap<String, Value>);

/// Integers and floats of every width are one kind each.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    String(String),
    Integer(i64),
    Float(f64),
    Flag(bool),
    Strings(Vec<String>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
}

impl Metadata {
    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn string(&self, key: &str) -> Option<&str> {
        if let Value::String(value) = self.0.get(key)? { Some(value) } else { None }
    }

    pub fn integer(&self, key: &str) -> Option<i64> {
        if let Value::Integer(value) = self.0.get(key)? { Some(*value) } else { None }
    }

    /// An integer counts as a float.
    pub fn float(&self, key: &str) -> Option<f64> {
        match self.0.get(key)? {
            Value::Float(value) => Some(*value),
            Value::Integer(value) => Some(*value as f64),
            _ => None,
        }
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        if let Value::Flag(value) = self.0.get(key)? { Some(*value) } else { None }
    }

    pub fn strings(&self, key: &str) -> Option<&[String]> {
        if let Value::Strings(values) = self.0.get(key)? { Some(values) } else { None }
    }

    /// A list of flags counts as zeros and ones.
    pub fn integers(&self, key: &str) -> Option<&[i64]> {
        if let Value::Integers(values) = self.0.get(key)? { Some(values) } else { None }
    }

    pub fn floats(&self, key: &str) -> Option<&[f32]> {
        if let Value::Floats(values) = self.0.get(key)? { Some(values) } else { None }
    }

    /// A null stands for what is no setting: a number that is not finite, or a list as long as a vocabulary.
    pub(crate) fn json(&self, key: &str) -> Option<serde_json::Value> {
        const LONGEST: usize = 1 << 16;
        Some(match self.0.get(key)? {
            Value::String(value) => value.as_str().into(),
            Value::Integer(value) => (*value).into(),
            Value::Float(value) => (*value).into(),
            Value::Flag(value) => (*value).into(),
            Value::Strings(values) if values.len() <= LONGEST => values[..].into(),
            Value::Integers(values) if values.len() <= LONGEST => values[..].into(),
            Value::Floats(values) if values.len() <= LONGEST => values[..].into(),
            _ => serde_json::Value::Null,
        })
    }
}

/// Only the keys: the values hold a whole vocabulary.
impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

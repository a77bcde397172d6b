//! Small GGUF files, sound or not.

use std::collections::BTreeMap;

/// A value's type number and its bytes.
pub type Value = (u32, Vec<u8>);

pub fn integer(value: u32) -> Value {
    (4, value.to_le_bytes().into())
}

pub fn float(value: f32) -> Value {
    (6, value.to_le_bytes().into())
}

pub fn string(value: &str) -> Value {
    (8, [&(value.len() as u64).to_le_bytes(), value.as_bytes()].concat())
}

pub fn list(items: &[Value]) -> Value {
    let mut bytes = [&items[0].0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
    bytes.extend(items.iter().flat_map(|item| &item.1));
    (9, bytes)
}

pub struct Gguf {
    pub keys: BTreeMap<String, Value>,
    /// The name, the type number, the dimensions from the innermost, and the values.
    pub tensors: Vec<(&'static str, u32, Vec<u64>, Vec<f32>)>,
    pub alignment: usize,
}

impl Gguf {
    pub fn llama() -> Self {
        Self::of("llama")
    }

    /// The start of a model with two heads of four.
    pub fn of(architecture: &str) -> Self {
        let settings = [
            ("block_count", integer(1)),
            ("context_length", integer(64)),
            ("embedding_length", integer(8)),
            ("feed_forward_length", integer(16)),
            ("attention.head_count", integer(2)),
            ("attention.layer_norm_rms_epsilon", float(0.25)),
        ];
        let mut keys = BTreeMap::from(settings.map(|(key, value)| (format!("{architecture}.{key}"), value)));
        keys.insert("general.architecture".into(), string(architecture));
        let tensors = vec![("token_embd.weight", 0, vec![8, 3], vec![0.5; 24])];
        Self { keys, tensors, alignment: 32 }
    }

    pub fn key(mut self, key: &str, value: Value) -> Self {
        self.keys.insert(key.into(), value);
        self
    }

    pub fn tensor(mut self, name: &'static str, kind: u32, dimensions: &[u64], values: &[f32]) -> Self {
        self.tensors.push((name, kind, dimensions.into(), values.into()));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend([self.tensors.len(), self.keys.len()].iter().flat_map(|&n| (n as u64).to_le_bytes()));
        for (key, (kind, value)) in &self.keys {
            header.extend([&string(key).1[..], &kind.to_le_bytes(), value].concat());
        }
        let mut data = Vec::new();
        for (name, kind, dimensions, values) in &self.tensors {
            data.resize(data.len().next_multiple_of(self.alignment), 0);
            header.extend(string(name).1);
            header.extend((dimensions.len() as u32).to_le_bytes());
            header.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
            header.extend(kind.to_le_bytes());
            header.extend((data.len() as u64).to_le_bytes());
            data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        header.resize(header.len().next_multiple_of(self.alignment), 0);
        [header, data].concat()
    }
}

//! Sixteen bytes: what every hot loop loads at a time. As f16 they are eight values.

use cubecl::prelude::*;
use half::f16;

pub type Chunk = Vector<u32, Const<4>>;
pub type Floats = Vector<f32, Const<4>>;
pub type Halves = Vector<f16, Const<2>>;

/// Two values as a word of f16.
#[cube]
pub fn narrow(low: f32, high: f32) -> u32 {
    let mut pair = Vector::<f32, Const<2>>::new(low);
    pair.insert(1usize, high);
    u32::reinterpret(Halves::cast_from(pair))
}

/// `values[at..at + 8]` as f16.
#[cube]
pub fn pack(values: &Array<f32>, #[comptime] at: usize) -> Chunk {
    let mut chunk = Chunk::new(0u32);
    #[unroll]
    for word in 0..4usize {
        chunk.insert(word, narrow(values[at + 2 * word], values[at + 2 * word + 1]));
    }
    chunk
}

/// The eight f16 of `chunk`.
#[cube]
pub fn unpack(chunk: Chunk) -> Array<f32> {
    let mut values = Array::<f32>::new(8usize);
    #[unroll]
    for word in 0..4usize {
        let pair = Vector::<f32, Const<2>>::cast_from(Halves::reinterpret(chunk.extract(word)));
        values[2 * word] = pair.extract(0usize);
        values[2 * word + 1] = pair.extract(1usize);
    }
    values
}

/// `sum` plus the dot product of eight values with `low` and `high`.
#[cube]
pub fn dot8(values: &Array<f32>, low: Floats, high: Floats, sum: f32) -> f32 {
    let mut sum = sum;
    #[unroll]
    for i in 0..4usize {
        sum = fma(values[i], low.extract(i), sum);
        sum = fma(values[i + 4], high.extract(i), sum);
    }
    sum
}

/// `values[at..at + 4]` as one vector.
#[cube]
pub fn floats(values: &Array<f32>, #[comptime] at: usize) -> Floats {
    let mut vector = Floats::new(0.0f32);
    #[unroll]
    for i in 0..4usize {
        vector.insert(i, values[at + i]);
    }
    vector
}

/// `count` registers that hold `value`.
#[cube]
pub fn filled(#[comptime] count: usize, value: f32) -> Array<f32> {
    let mut values = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        values[i] = value;
    }
    values
}

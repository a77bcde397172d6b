//! Sixteen bytes: what every hot loop loads at a time. As f16 they are eight values.

use cubecl::prelude::*;
use half::f16;

pub type Chunk = Vector<u32, Const<4>>;
pub type Floats = Vector<f32, Const<4>>;
pub type Halves = Vector<f16, Const<2>>;

#[cube]
pub fn narrow(low: f32, high: f32) -> Halves {
    let mut pair = Vector::<f32, Const<2>>::new(low);
    pair.insert(1usize, high);
    Halves::cast_from(pair)
}

/// Eight values as f16.
#[cube]
pub fn pack(eight: &Eight) -> Chunk {
    let mut chunk = Chunk::new(0u32);
    #[unroll]
    for word in 0..4usize {
        let four = if comptime!(word < 2) { eight.low } else { eight.high };
        let pair = narrow(four.extract(comptime!(word % 2 * 2)), four.extract(comptime!(word % 2 * 2 + 1)));
        chunk.insert(word, u32::reinterpret(pair));
    }
    chunk
}

/// The eight f16 of `chunk`.
#[cube]
pub fn unpack(chunk: Chunk) -> Eight {
    Eight { low: widen(chunk, 0usize), high: widen(chunk, 2usize) }
}

#[cube]
fn widen(chunk: Chunk, #[comptime] word: usize) -> Floats {
    let mut words = Vector::<u32, Const<2>>::new(chunk.extract(word));
    words.insert(1usize, chunk.extract(comptime!(word + 1)));
    Floats::cast_from(Vector::<f16, Const<4>>::reinterpret(words))
}

/// Eight values, as two vectors: compilers take far longer over the same work done value by value.
#[derive(CubeType)]
pub struct Eight {
    pub low: Floats,
    pub high: Floats,
}

#[cube]
impl Eight {
    /// `values[at..at + 8]`.
    pub fn read(values: &[f32], #[comptime] at: usize) -> Eight {
        let mut low = Floats::new(values[at]);
        let mut high = Floats::new(values[at + 4]);
        #[unroll]
        for i in 1..4usize {
            low.insert(i, values[at + i]);
            high.insert(i, values[at + 4 + i]);
        }
        Eight { low, high }
    }

    pub fn dot(&self, other: &Eight) -> f32 {
        self.low.dot(other.low) + self.high.dot(other.high)
    }

    /// Adds the products with `other` to four sums, which between them make a dot product.
    pub fn add_products(&self, other: &Eight, sums: Floats) -> Floats {
        fma(self.high, other.high, fma(self.low, other.low, sums))
    }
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

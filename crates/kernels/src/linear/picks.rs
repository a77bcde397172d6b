//! The experts that a cube of the resident product multiplies by.

use cubecl::prelude::*;

use super::gather::NO_SLOT;

/// A pick is one token's use of one expert.
#[derive(CubeLaunch, CubeType)]
pub struct Picks {
    experts: Box<[u32]>,
    weights: Box<[f32]>,
    /// Each expert's place in the buffer.
    slots: Box<[u32]>,
    /// A row for each expert.
    biases: ComptimeOption<Box<[f32]>>,
    /// CubeCL's hash of an option leaves out which variant it is.
    #[cube(comptime)]
    _has_biases: bool,
    #[cube(comptime)]
    pub uses: Uses,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Uses {
    /// Each pick has a row of the output, and so many neighbours read one row of the input.
    Apart(usize),
    /// Each pick has a row of the input, and the weighted sum of so many neighbours is a row of the output. Their rows
    /// of weights count as one long row.
    Summed(usize),
}

impl Uses {
    /// The picks of a cube.
    pub fn joined(self) -> usize {
        if let Self::Summed(count) = self { count } else { 1 }
    }

    /// The picks that read one row of the input.
    pub fn shared(self) -> usize {
        if let Self::Apart(count) = self { count } else { 1 }
    }
}

#[cube]
impl Picks {
    /// The cube's pick number `index`, among all.
    pub fn own(&self, index: usize) -> usize {
        CUBE_POS_Y as usize * comptime!(self.uses.joined()) + index
    }

    pub fn slot(&self, index: usize) -> u32 {
        self.slots[self.experts[self.own(index)] as usize]
    }

    pub fn weight(&self, index: usize) -> f32 {
        if comptime!(matches!(self.uses, Uses::Summed(_))) {
            self.weights[self.own(index)]
        } else {
            1.0f32.runtime()
        }
    }

    /// What the cube's picks add to row number `row` of their `rows`.
    pub fn bias(&self, row: usize, rows: usize) -> f32 {
        let mut sum = 0.0f32;
        #[comptime]
        if let ComptimeOption::Some(biases) = &self.biases {
            #[unroll]
            for index in 0..comptime!(self.uses.joined()) {
                let bias = biases[self.experts[self.own(index)] as usize * rows + row];
                sum += select(self.slot(index) == NO_SLOT, 0.0, self.weight(index) * bias);
            }
        }
        sum
    }
}

//! The product of rows with strips of columns, each as narrow as the matrix cores allow: 8 on NVIDIA, 16 on RDNA.
//!
//! Both operands are in registers, as chunks. A lane has its rows as in a tile, and column `first_row` of each strip.

use cubecl::cmma::MmaDefinition;
use cubecl::prelude::*;
use half::f16;

use crate::chunk::Chunk;
use crate::target::Isa;
use crate::tile::{Form, Fragment, sum_part, tensor_column, tensor_rows, wmma_operands, zero_fragments};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct StripShape {
    pub form: Form,
    /// Rows in each lane: an even number on NVIDIA.
    pub rows: usize,
    pub strips: usize,
}

impl StripShape {
    pub fn strip_columns(self) -> usize {
        self.form.row_step
    }

    pub fn columns(self) -> usize {
        self.strips * self.strip_columns()
    }

    /// A lane's sums for each of its rows, in one strip.
    fn strip_sums(self) -> usize {
        self.strip_columns() / self.form.row_lanes
    }

    fn fragment_rows(self) -> usize {
        if self.form.isa == Isa::Nvidia { 2 } else { 1 }
    }
}

#[derive(CubeType)]
pub struct StripSums {
    /// `[rows][strip]`.
    fragments: Sequence<Fragment>,
    #[cube(comptime)]
    shape: StripShape,
}

#[cube]
impl StripSums {
    pub fn zeros(#[comptime] shape: StripShape) -> StripSums {
        let count = comptime!(shape.rows / shape.fragment_rows() * shape.strips);
        StripSums {
            fragments: zero_fragments(count, comptime!(shape.fragment_rows() * shape.strip_sums())),
            shape,
        }
    }

    /// `left` is `[row][depth]`, and `right` is `[strip][depth]`.
    pub fn multiply(&mut self, left: &Sequence<Chunk>, right: &Sequence<Chunk>) {
        let (rows, strips, depth) = comptime!((self.shape.rows, self.shape.strips, self.shape.form.depth));
        if comptime!(self.shape.form.isa == Isa::Nvidia) {
            let (mma, a) = (MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize), tensor_rows(left));
            #[unroll]
            for i in 0..comptime!(2 * strips) {
                let (half, strip) = comptime!((i / strips, i % strips));
                let b = tensor_column(*right.index(strip), half);
                #[unroll]
                for pair in 0..comptime!(rows / 2) {
                    let sums = self.fragments.index_mut(comptime!(pair * strips + strip));
                    mma.execute_inplace(a.index(comptime!(2 * pair + half)), &b, sums);
                }
            }
        } else {
            let mma = MmaDefinition::<f16, f16, f32>::new(16usize, 16usize, 16usize);
            let (a, b) = (wmma_operands(right, depth), wmma_operands(left, depth));
            #[unroll]
            for i in 0..comptime!(rows * strips) {
                let (row, strip) = comptime!((i / strips, i % strips));
                mma.execute_inplace(a.index(strip), b.index(row), self.fragments.index_mut(i));
            }
        }
    }

    /// Writes the plane's sums as `[column][stride]`. This lane's first row goes to `at` in column 0.
    pub fn store(&self, shared: &mut [f32], at: usize, #[comptime] stride: usize) {
        let shape = comptime!(self.shape);
        let (count, together) = comptime!((shape.strip_sums(), shape.fragment_rows()));
        // RDNA3's half-waves take alternate columns.
        let (part_step, sum_step) = comptime!(if shape.form.isa == Isa::Rdna3 { (1, 2) } else { (count, 1) });
        let at = at + sum_part(comptime!(shape.form)) * comptime!(part_step * stride);
        #[unroll]
        for i in 0..comptime!(shape.rows * shape.strips * count) {
            let (row, strip, e) = comptime!((i / count / shape.strips, i / count % shape.strips, i % count));
            let column = comptime!(strip * shape.strip_columns() + e * sum_step);
            let fragment = self.fragments.index(comptime!(row / together * shape.strips + strip));
            shared[at + comptime!(column * stride + row * shape.form.row_step)] =
                fragment[comptime!(row % together * count + e)].extract(0usize);
        }
    }
}

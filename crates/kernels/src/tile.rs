//! The tile product, `left × rightᵀ`, on each vendor's matrix cores and on none.
//!
//! Thirty-two lanes multiply some rows, held in registers, by 32 columns, read from shared memory. Both
//! come as chunks of eight f16 along the summed dimension. A sum does not care about the order of its
//! terms, so chunks go into the fragments as they are, and no form needs a transposing load.
//!
//! Columns are assigned so that, in every form, a lane's sums are runs of eight neighbouring columns.
//! A run is a chunk, so one product's result is the next one's left operand: attention relies on that.

use cubecl::cmma::MmaDefinition;
use cubecl::prelude::*;
use half::f16;

use crate::chunk::{Chunk, Floats, Halves, floats, dot8, unpack};
use crate::gpu::Isa;
use crate::team::{Fold, across};

pub const LANES: usize = 32;
pub const COLUMNS: usize = 32;

/// How a tile is spread over the lanes.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Form {
    pub isa: Isa,
    /// Lanes that share a row's sums. It is also the number of chunks that one product sums over.
    pub row_lanes: usize,
    /// Lanes that share a row's chunks. RDNA3 wants both half-waves to hold the same ones.
    pub share: usize,
    /// Chunks of each row that a lane holds.
    pub depth: usize,
    /// The distance between one lane's rows.
    pub row_step: usize,
    /// A lane's sums for each of its rows.
    pub sums: usize,
}

impl Form {
    pub fn of(isa: Isa) -> Self {
        let (row_lanes, share) = match isa {
            Isa::Nvidia => (4, 4),
            Isa::Rdna4 => (2, 2),
            Isa::Rdna3 => (2, 1),
            Isa::AmdDot | Isa::Portable => (1, 1),
        };
        let (depth, row_step, sums) = (row_lanes / share, LANES / row_lanes, COLUMNS / row_lanes);
        Self { isa, row_lanes, share, depth, row_step, sums }
    }

    /// The distance between the lanes that share a row.
    fn lane_stride(self) -> usize {
        if self.isa == Isa::Nvidia { 1 } else { self.row_step }
    }
}

#[cube]
fn lane() -> usize {
    UNIT_POS as usize % LANES
}

/// This lane's first row.
#[cube]
pub fn first_row(#[comptime] form: Form) -> usize {
    if comptime!(form.isa == Isa::Nvidia) { lane() / 4 } else { lane() % form.row_step }
}

/// Which of the lanes that share a row's sums this is.
#[cube]
pub fn sum_part(#[comptime] form: Form) -> usize {
    lane() / comptime!(form.lane_stride()) % form.row_lanes
}

/// Which of the lanes that share a row's chunks this is.
#[cube]
pub fn chunk_part(#[comptime] form: Form) -> usize {
    sum_part(form) % form.share
}

/// The column of this lane's sum number `index`, counting on through neighbouring tiles.
#[cube]
pub fn column(#[comptime] index: usize, #[comptime] form: Form) -> usize {
    sum_part(form) * 8 + comptime!(index / 8 * 8 * form.row_lanes + index % 8)
}

/// Folds `value` over the lanes that share a row.
#[cube]
pub fn across_row(value: f32, #[comptime] form: Form, #[comptime] how: Fold) -> f32 {
    across(value, comptime!(form.row_lanes), comptime!(form.lane_stride()), how)
}

/// Makes one run of this lane's sums row `row` of a left operand.
#[cube]
pub fn set_left(left: &mut Array<Chunk>, #[comptime] row: usize, run: Chunk, #[comptime] form: Form) {
    if comptime!(form.isa == Isa::Rdna3) {
        let mut other = run;
        #[unroll]
        for word in 0..4usize {
            other.insert(word, plane_shuffle_xor(run.extract(word), 16u32));
        }
        let is_first = sum_part(form) == 0;
        left[2 * row] = select(is_first, run, other);
        left[2 * row + 1] = select(is_first, other, run);
    } else {
        left[row] = run;
    }
}

/// Where a product's right operand lies, and where its sums go.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Shape {
    pub form: Form,
    /// Rows in each lane: an even number on NVIDIA.
    pub rows: usize,
    /// Tiles side by side.
    pub tiles: usize,
    /// In the right operand, the distances between columns, and between a column's chunks.
    pub column_stride: usize,
    pub chunk_stride: usize,
}

impl Shape {
    /// A lane's sums for each of its rows.
    pub fn row_sums(self) -> usize {
        self.tiles * self.form.sums
    }
}

/// Adds a product to `sums`, which is `[row][sum]`. `left` is `[row][depth]`, and `right[at]` is
/// this lane's first chunk of column 0.
#[cube]
pub fn multiply(left: &Array<Chunk>, right: &[Chunk], at: usize, sums: &mut Array<f32>, #[comptime] shape: Shape) {
    #[unroll]
    for tile in 0..comptime!(shape.tiles) {
        let at = at + comptime!(tile * COLUMNS * shape.column_stride);
        let first = comptime!(tile * shape.form.sums);
        match comptime!(shape.form.isa) {
            Isa::Nvidia => on_tensor_cores(left, right, at, sums, first, shape),
            Isa::Rdna3 | Isa::Rdna4 => on_wmma(left, right, at, sums, first, shape),
            Isa::AmdDot | Isa::Portable => on_each_lane(left, right, at, sums, first, shape),
        }
    }
}

/// 16×8×16, with the rows as A. A lane gets columns `2t` and `2t + 1` of each of four products.
#[cube]
fn on_tensor_cores(
    left: &Array<Chunk>,
    right: &[Chunk],
    at: usize,
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] shape: Shape,
) {
    let mma = MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
    let own_column = lane() / 8 * 8 + lane() / 4 % 2;
    let at = at + own_column * shape.column_stride;
    #[unroll]
    for product in 0..4usize {
        let column = right[at + comptime!(2 * product * shape.column_stride)];
        #[unroll]
        for pair in 0..comptime!(shape.rows / 2) {
            let mut c = Array::<Vector<f32, Const<2>>>::new(2usize);
            #[unroll]
            for row in 0..2usize {
                let sum = comptime!((2 * pair + row) * shape.row_sums() + first + 2 * product);
                let mut two = Vector::<f32, Const<2>>::new(sums[sum]);
                two.insert(1usize, sums[sum + 1]);
                c[row] = two;
            }
            #[unroll]
            for half in 0..2usize {
                let mut a = Array::<Halves>::new(4usize);
                let mut b = Array::<Halves>::new(2usize);
                #[unroll]
                for i in 0..2usize {
                    let word = comptime!(2 * half + i);
                    a[2 * i] = Halves::reinterpret(left[2 * pair].extract(word));
                    a[2 * i + 1] = Halves::reinterpret(left[2 * pair + 1].extract(word));
                    b[i] = Halves::reinterpret(column.extract(word));
                }
                mma.execute_inplace(&a, &b, &mut c);
            }
            #[unroll]
            for i in 0..4usize {
                let sum = comptime!((2 * pair + i / 2) * shape.row_sums() + first + 2 * product + i % 2);
                sums[sum] = c[comptime!(i / 2)].extract(comptime!(i % 2));
            }
        }
    }
}

/// 16×16×16, with the rows as B, so that a lane's sums share a row. Sum `e` of half-wave `h` is A's row
/// `8h + e` on RDNA4, and `2e + h` on RDNA3.
#[cube]
fn on_wmma(
    left: &Array<Chunk>,
    right: &[Chunk],
    at: usize,
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] shape: Shape,
) {
    let mma = MmaDefinition::<f16, f16, f32>::new(16usize, 16usize, 16usize);
    let depth = comptime!(shape.form.depth);
    let a_row = lane() % 16;
    let own_column = if comptime!(shape.form.isa == Isa::Rdna3) { a_row % 2 * 8 + a_row / 2 } else { a_row };
    let at = at + own_column * shape.column_stride;
    #[unroll]
    for product in 0..2usize {
        let mut a = Array::<Halves>::new(comptime!(4 * depth));
        #[unroll]
        for d in 0..depth {
            let column = right[at + comptime!(16 * product * shape.column_stride + d * shape.chunk_stride)];
            spread(column, &mut a, comptime!(4 * d));
        }
        #[unroll]
        for row in 0..comptime!(shape.rows) {
            let mut b = Array::<Halves>::new(comptime!(4 * depth));
            #[unroll]
            for d in 0..depth {
                spread(left[row * depth + d], &mut b, comptime!(4 * d));
            }
            let run = comptime!(row * shape.row_sums() + first + 8 * product);
            let mut c = Array::<Vector<f32, Const<1>>>::new(8usize);
            #[unroll]
            for e in 0..8usize {
                c[e] = Vector::new(sums[run + e]);
            }
            mma.execute_inplace(&a, &b, &mut c);
            #[unroll]
            for e in 0..8usize {
                sums[run + e] = c[e].extract(0usize);
            }
        }
    }
}

#[cube]
fn spread(chunk: Chunk, fragment: &mut Array<Halves>, #[comptime] at: usize) {
    #[unroll]
    for word in 0..4usize {
        fragment[at + word] = Halves::reinterpret(chunk.extract(word));
    }
}

/// Each lane has whole rows and talks to no other, so the size of a plane does not matter.
#[cube]
fn on_each_lane(
    left: &Array<Chunk>,
    right: &[Chunk],
    at: usize,
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] shape: Shape,
) {
    let mut rows = Array::<Floats>::new(comptime!(2 * shape.rows));
    #[unroll]
    for row in 0..comptime!(shape.rows) {
        let values = unpack(left[row]);
        rows[2 * row] = floats(&values, 0usize);
        rows[2 * row + 1] = floats(&values, 4usize);
    }
    #[unroll]
    for column in 0..COLUMNS {
        let values = unpack(right[at + comptime!(column * shape.column_stride)]);
        #[unroll]
        for row in 0..comptime!(shape.rows) {
            let sum = comptime!(row * shape.row_sums() + first + column);
            sums[sum] = dot8(&values, rows[2 * row], rows[2 * row + 1], sums[sum]);
        }
    }
}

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

use crate::chunk::{Chunk, Eight, Floats, Halves, unpack};
use crate::target::Isa;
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
    /// Neighbouring columns in a lane.
    pub run: usize,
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
        Self { isa, row_lanes, share, depth, row_step, sums, run: 8 }
    }

    /// Hopper's product reads its columns itself, and so has them in their natural order.
    pub fn of_warpgroup() -> Self {
        Self { run: 2, ..Self::of(Isa::Nvidia) }
    }

    /// How far a lane's sum number `index` is from its first, counting on through neighbouring tiles.
    pub fn column_offset(self, index: usize) -> usize {
        index / self.run * self.run * self.row_lanes + index % self.run
    }

    /// Without matrix cores, one product is hundreds of instructions: unrolled, a loop of them takes
    /// minutes to compile.
    pub fn unrolls(self) -> bool {
        self.row_lanes > 1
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

/// The column of this lane's first sum.
#[cube]
pub fn first_column(#[comptime] form: Form) -> usize {
    sum_part(form) * form.run
}

/// Where a column of the right operand lies in shared memory. RDNA3's neighbouring lanes read columns
/// eight apart, which would share a bank.
#[cube]
pub fn staged_column(column: usize, #[comptime] form: Form) -> usize {
    if comptime!(form.isa == Isa::Rdna3) { column ^ (column / 8 % 2 * 4) } else { column }
}

/// Folds `value` over the lanes that share a row.
#[cube]
pub fn across_row(value: f32, #[comptime] form: Form, #[comptime] how: Fold) -> f32 {
    across(value, comptime!(form.row_lanes), comptime!(form.lane_stride()), how)
}

/// Makes the next row of a left operand from a chunk in each of the lanes that share its sums.
#[cube]
pub fn push_row(left: &mut Sequence<Chunk>, run: Chunk, #[comptime] form: Form) {
    if comptime!(form.isa == Isa::Rdna3) {
        let mut other = run;
        #[unroll]
        for word in 0..4usize {
            other.insert(word, plane_shuffle_xor(run.extract(word), 16u32));
        }
        let is_first = sum_part(form) == 0;
        left.push(select(is_first, run, other));
        left.push(select(is_first, other, run));
    } else {
        left.push(run);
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
    pub fn of_warpgroup(columns: usize) -> Self {
        Self {
            form: Form::of_warpgroup(),
            rows: 2,
            tiles: columns / COLUMNS,
            column_stride: 0,
            chunk_stride: 0,
        }
    }

    pub fn columns(self) -> usize {
        self.tiles * COLUMNS
    }

    /// A lane's sums for each of its rows.
    pub fn row_sums(self) -> usize {
        self.tiles * self.form.sums
    }

    /// Sums in a fragment: two of each of two rows on NVIDIA, and a run elsewhere.
    fn fragment(self) -> usize {
        if self.form.isa == Isa::Nvidia { 4 } else { 8 }
    }

    /// The fragment that holds a sum, and its place there.
    fn place(self, row: usize, index: usize) -> (usize, usize) {
        if self.form.isa == Isa::Nvidia {
            (row / 2 * self.row_sums() / 2 + index / 2, row % 2 * 2 + index % 2)
        } else {
            ((row * self.row_sums() + index) / 8, index % 8)
        }
    }
}

pub type Fragment = Array<Vector<f32, Const<1>>>;

/// A lane's sums, `Shape::row_sums` for each of its rows, kept as the instructions' own fragments.
#[derive(CubeType)]
pub struct Sums {
    fragments: Sequence<Fragment>,
    #[cube(comptime)]
    pub shape: Shape,
}

#[cube]
pub fn zero_fragments(#[comptime] count: usize, #[comptime] length: usize) -> Sequence<Fragment> {
    let mut fragments = Sequence::<Fragment>::new();
    let zero = Vector::new(0.0f32);
    #[unroll]
    for _ in 0..count {
        let mut fragment = Fragment::new(length);
        #[unroll]
        for e in 0..length {
            fragment[e] = zero;
        }
        fragments.push(fragment);
    }
    fragments
}

#[cube]
impl Sums {
    pub fn zeros(#[comptime] shape: Shape) -> Sums {
        let count = comptime!(shape.rows * shape.row_sums() / shape.fragment());
        Sums { fragments: zero_fragments(count, comptime!(shape.fragment())), shape }
    }

    /// Fragment after fragment.
    pub fn all(&self) -> Sequence<f32> {
        let (mut values, length) = (Sequence::<f32>::new(), comptime!(self.shape.fragment()));
        #[unroll]
        for i in 0..comptime!(self.shape.rows * self.shape.row_sums()) {
            values.push(self.fragments.index(comptime!(i / length))[comptime!(i % length)].extract(0usize));
        }
        values
    }

    pub fn replace(&mut self, values: &Sequence<f32>) {
        let length = comptime!(self.shape.fragment());
        #[unroll]
        for i in 0..values.len() {
            self.fragments.index_mut(comptime!(i / length))[comptime!(i % length)] =
                Vector::new(*values.index(i));
        }
    }

    pub fn get(&self, #[comptime] row: usize, #[comptime] index: usize) -> f32 {
        let (fragment, e) = comptime!(self.shape.place(row, index));
        self.fragments.index(fragment)[e].extract(0usize)
    }

    pub fn set(&mut self, #[comptime] row: usize, #[comptime] index: usize, value: f32) {
        let (fragment, e) = comptime!(self.shape.place(row, index));
        self.fragments.index_mut(fragment)[e] = Vector::new(value);
    }

    /// Sums `8 * run..8 * run + 8` of a row: those of eight neighbouring columns.
    pub fn run(&self, #[comptime] row: usize, #[comptime] run: usize) -> Eight {
        let mut low = Floats::new(self.get(row, comptime!(8 * run)));
        let mut high = Floats::new(self.get(row, comptime!(8 * run + 4)));
        #[unroll]
        for i in 1..4usize {
            low.insert(i, self.get(row, comptime!(8 * run + i)));
            high.insert(i, self.get(row, comptime!(8 * run + 4 + i)));
        }
        Eight { low, high }
    }

    /// Adds a product. `left` is `[row][depth]`, and `right[at]` is this lane's first chunk of column 0.
    pub fn multiply(&mut self, left: &Sequence<Chunk>, right: &[Chunk], at: usize) {
        match comptime!(self.shape.form.isa) {
            Isa::Nvidia => self.on_tensor_cores(left, right, at),
            Isa::Rdna3 | Isa::Rdna4 => self.on_wmma(left, right, at),
            Isa::AmdDot | Isa::Portable => self.on_each_lane(left, right, at),
        }
    }

    /// 16×8×16, with the rows as A, and half of each chunk at a time. Of each eight columns that B holds,
    /// lane `t` of a row gets `2t` and `2t + 1`: so four products make a run.
    fn on_tensor_cores(&mut self, left: &Sequence<Chunk>, right: &[Chunk], at: usize) {
        let (mma, shape) =
            (MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize), comptime!(self.shape));
        let a = tensor_rows(left);
        let at = at + (lane() / 8 * 8 + lane() / 4 % 2) * shape.column_stride;
        #[unroll]
        for product in 0..comptime!(4 * shape.tiles) {
            let column =
                right[at + comptime!((product / 4 * COLUMNS + product % 4 * 2) * shape.column_stride)];
            #[unroll]
            for half in 0..2usize {
                let b = tensor_column(column, half);
                #[unroll]
                for pair in 0..comptime!(shape.rows / 2) {
                    let c = self.fragments.index_mut(comptime!(shape.place(2 * pair, 2 * product).0));
                    mma.execute_inplace(a.index(comptime!(2 * pair + half)), &b, c);
                }
            }
        }
    }

    /// 16×16×16, with the rows as B, so that a lane's sums share a row. Sum `e` of half-wave `h` is A's row
    /// `8h + e` on RDNA4, and `2e + h` on RDNA3.
    fn on_wmma(&mut self, left: &Sequence<Chunk>, right: &[Chunk], at: usize) {
        let (mma, shape) =
            (MmaDefinition::<f16, f16, f32>::new(16usize, 16usize, 16usize), comptime!(self.shape));
        let depth = comptime!(shape.form.depth);
        let b = wmma_operands(left, depth);
        let a_row = lane() % 16;
        let own_column =
            if comptime!(shape.form.isa == Isa::Rdna3) { a_row % 2 * 8 + a_row / 2 } else { a_row };
        let at = at + staged_column(own_column, comptime!(shape.form)) * shape.column_stride;
        #[unroll]
        for product in 0..comptime!(2 * shape.tiles) {
            let mut a = Array::<Halves>::new(comptime!(4 * depth));
            #[unroll]
            for d in 0..depth {
                let column =
                    right[at + comptime!(16 * product * shape.column_stride + d * shape.chunk_stride)];
                #[unroll]
                for word in 0..4usize {
                    a[4 * d + word] = halves(column, word);
                }
            }
            #[unroll]
            for row in 0..comptime!(shape.rows) {
                mma.execute_inplace(
                    &a,
                    b.index(row),
                    self.fragments.index_mut(comptime!(shape.place(row, 8 * product).0)),
                );
            }
        }
    }

    /// Each lane has whole rows and talks to no other, so the size of a plane does not matter.
    fn on_each_lane(&mut self, left: &Sequence<Chunk>, right: &[Chunk], at: usize) {
        let shape = comptime!(self.shape);
        let mut rows = Sequence::<Eight>::new();
        #[unroll]
        for row in 0..comptime!(shape.rows) {
            rows.push(unpack(*left.index(row)));
        }
        #[unroll]
        for column in 0..comptime!(shape.row_sums()) {
            let values = unpack(right[at + comptime!(column * shape.column_stride)]);
            #[unroll]
            for row in 0..comptime!(shape.rows) {
                let sum = self.get(row, column) + values.dot(rows.index(row));
                self.set(row, column, sum);
            }
        }
    }
}

/// NVIDIA's A fragments, `[pair of rows][half]`, from a chunk of each row.
#[cube]
pub fn tensor_rows(rows: &Sequence<Chunk>) -> Sequence<Array<Halves>> {
    let mut fragments = Sequence::<Array<Halves>>::new();
    #[unroll]
    for i in 0..rows.len() {
        let (pair, half) = comptime!((i / 2, i % 2));
        let mut fragment = Array::<Halves>::new(4usize);
        #[unroll]
        for e in 0..4usize {
            fragment[e] = halves(*rows.index(comptime!(2 * pair + e % 2)), comptime!(2 * half + e / 2));
        }
        fragments.push(fragment);
    }
    fragments
}

/// NVIDIA's B fragment.
#[cube]
pub fn tensor_column(column: Chunk, #[comptime] half: usize) -> Array<Halves> {
    let mut fragment = Array::<Halves>::new(2usize);
    fragment[0] = halves(column, comptime!(2 * half));
    fragment[1] = halves(column, comptime!(2 * half + 1));
    fragment
}

/// RDNA's fragments, of `depth` chunks each.
#[cube]
pub fn wmma_operands(chunks: &Sequence<Chunk>, #[comptime] depth: usize) -> Sequence<Array<Halves>> {
    let (mut fragments, count) = (Sequence::<Array<Halves>>::new(), chunks.len());
    #[unroll]
    for i in 0..comptime!(count / depth) {
        let mut fragment = Array::<Halves>::new(comptime!(4 * depth));
        #[unroll]
        for e in 0..comptime!(4 * depth) {
            fragment[e] = halves(*chunks.index(comptime!(i * depth + e / 4)), comptime!(e % 4));
        }
        fragments.push(fragment);
    }
    fragments
}

#[cube]
fn halves(chunk: Chunk, #[comptime] word: usize) -> Halves {
    Halves::reinterpret(chunk.extract(word))
}

//! Weight matrices, and their product with activations.
//!
//! Rows are interleaved in strips of [`STRIP`], a row to a lane. So a product reads its weights in one
//! stream, broadcasts the activations, and never adds across lanes.

mod activations;
mod dense;
mod layout;
mod quantized;
#[cfg(test)]
mod tests;
mod tile;

use std::fmt;
use std::mem::MaybeUninit;

use portfire_core::{DType, RawTensor};
use rayon::prelude::*;

use self::activations::Rounded;
pub use self::activations::with_fine_rounding;
use self::layout::Layout;
use self::tile::Task;
use crate::memory::{Arena, Disjoint, Plot};
use crate::pool;
use crate::simd::{Isa, LANES};

/// Rows in a strip.
const STRIP: usize = LANES;

/// The activations of a task stay in the second-level cache while its weights stream past.
const TASK_ACTIVATION_BYTES: usize = 192 << 10;
/// Fewer multiplications than this are not worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 16;
/// A thread's share is cut into several tasks, so that a slow thread holds the others up only a little.
const TASKS_PER_THREAD: usize = 4;
/// But into none of fewer multiplications than this: each task waits for its streams of weights to start.
const CUT_PRODUCTS: usize = 1 << 20;

/// The rows of one or more tensors, each still in its own type.
pub struct Matrix {
    parts: Vec<Part>,
    columns: usize,
    isa: Isa,
}

struct Part {
    dtype: DType,
    first_row: usize,
    rows: usize,
    /// The last strip is filled up with rows of zeros.
    strips: Plot,
    strip_bytes: usize,
}

impl Matrix {
    /// Stacks the rows of `parts`, which have the same number of columns.
    pub fn new(parts: &[RawTensor]) -> Self {
        let size = |part: &RawTensor| Self::bytes(part.dtype(), part.rows(), part.columns());
        Self::within(&Arena::new(parts.iter().map(size)), parts)
    }

    pub(crate) fn within(arena: &Arena, parts: &[RawTensor]) -> Self {
        let columns = parts.first().map_or(0, RawTensor::columns);
        assert!(columns > 0, "a matrix needs a column, and {parts:?} has none");
        assert!(parts.iter().all(|part| part.columns() == columns), "the columns of {parts:?} differ");
        let mut matrix = Self { parts: Vec::new(), columns, isa: Isa::best() };
        for tensor in parts {
            matrix.parts.push(Part::new(arena, tensor, matrix.rows()));
        }
        matrix
    }

    /// The memory that a part of this type and shape takes.
    pub fn bytes(dtype: DType, rows: usize, columns: usize) -> usize {
        let strip = match Layout::of(dtype) {
            Some(layout) => columns / layout.scheme.block_len() * layout.block_bytes(),
            None => STRIP * dtype.row_bytes(columns),
        };
        rows.div_ceil(STRIP) * strip
    }

    pub fn rows(&self) -> usize {
        self.parts.last().map_or(0, |part| part.first_row + part.rows)
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Expands one row, as an embedding lookup does.
    pub fn row(&self, index: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "the output is not one row of {self:?}");
        let Some(part) = self.parts.iter().find(|part| index < part.first_row + part.rows) else {
            panic!("{self:?} has no row {index}");
        };
        let row = index - part.first_row;
        let strip = part.strip(row / STRIP);
        match Layout::of(part.dtype) {
            Some(layout) => layout.read_row(strip, row % STRIP, out),
            None => dense::read_row(part.dtype, strip, row % STRIP, out),
        }
    }

    /// `x · Wᵀ + bias + residual`, where `x` is `[tokens, columns]` and the result is `[tokens, rows]`.
    ///
    /// For block-quantised parts, `x` is rounded to eight bits in groups of 32.
    pub fn matmul(&self, x: &[f32], bias: Option<&[f32]>, residual: Option<&[f32]>) -> Vec<f32> {
        multiply_all(&[Product { matrix: self, x, bias, residual }]).remove(0)
    }
}

/// The arguments of [`Matrix::matmul`].
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub x: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
}

/// A thread takes a run of them at a time. Runs go on from one matrix to the next, so that all are equally long.
struct Tasks<'a> {
    all: Vec<(Task<'a>, &'a Product<'a>, Option<&'a Rounded>)>,
    starts: Vec<usize>,
    /// Strips that the last run still lacks.
    room: usize,
}

/// As one job, so that the threads meet only once. Neighbours with the same input round it once.
pub fn multiply_all(products: &[Product]) -> Vec<Vec<f32>> {
    products.iter().for_each(Product::check);
    let mut rounded = Vec::with_capacity(products.len());
    for alike in products.chunk_by(Product::shares_input) {
        let Product { matrix, x, .. } = alike[0];
        let own = alike[0].has_blocks().then(|| activations::quantize(matrix.isa, x, matrix.columns));
        rounded.push((alike, own));
    }
    let rounded = rounded.iter().flat_map(|(alike, own)| alike.iter().map(|_| own.as_ref()));
    let mut results = Vec::from_iter(products.iter().map(|product| Vec::with_capacity(product.outputs())));
    let outs = Vec::from_iter(results.iter_mut().map(|values| Disjoint::new(values.spare_capacity_mut())));
    let mut tasks = Tasks { all: Vec::new(), starts: Vec::new(), room: 0 };
    for ((product, rounded), out) in products.iter().zip(rounded).zip(&outs) {
        product.cut(rounded, out, products.len(), &mut tasks);
    }
    let Tasks { all, starts, .. } = tasks;
    pool::run(starts.len(), &|index| {
        for (task, Product { matrix, x, .. }, rounded) in
            &all[starts[index]..*starts.get(index + 1).unwrap_or(&all.len())]
        {
            match rounded {
                Some(rounded) if task.part.dtype.is_quantized() => {
                    quantized::multiply(matrix.isa, task, rounded)
                }
                _ => dense::multiply(matrix.isa, task, x, matrix.columns),
            }
        }
    });
    for (values, product) in results.iter_mut().zip(products) {
        // SAFETY: the tasks cover every strip of every part for every token, and each has written all of its own.
        unsafe { values.set_len(product.outputs()) };
    }
    results
}

impl Product<'_> {
    fn tokens(&self) -> usize {
        self.x.len() / self.matrix.columns
    }

    fn outputs(&self) -> usize {
        self.tokens() * self.matrix.rows()
    }

    fn has_blocks(&self) -> bool {
        self.outputs() > 0 && self.matrix.parts.iter().any(|part| part.dtype.is_quantized())
    }

    fn shares_input(&self, other: &Self) -> bool {
        std::ptr::eq(self.x, other.x)
            && (self.matrix.columns, self.has_blocks()) == (other.matrix.columns, other.has_blocks())
    }

    fn check(&self) {
        let Self { matrix, x, bias, residual } = *self;
        assert_eq!(x.len(), self.tokens() * matrix.columns, "the input is not whole rows for {matrix:?}");
        assert!(
            bias.is_none_or(|bias| bias.len() == matrix.rows()),
            "the bias is not one row for {matrix:?}"
        );
        assert!(
            residual.is_none_or(|own| own.len() == self.outputs()),
            "the residual is not {} rows for {matrix:?}",
            self.tokens()
        );
    }

    /// Into tasks, as one of so many `products`.
    fn cut<'a>(
        &'a self,
        rounded: Option<&'a Rounded>,
        out: &'a Disjoint<MaybeUninit<f32>>,
        products: usize,
        tasks: &mut Tasks<'a>,
    ) {
        if self.outputs() == 0 {
            return;
        }
        let (&Self { matrix, bias, residual, .. }, tokens, rows) = (self, self.tokens(), self.matrix.rows());
        let token_bytes =
            rounded.map_or(size_of_val(self.x) / tokens, |rounded| size_of_val(rounded.groups(0)));
        let task_tokens = tile::whole_tiles(TASK_ACTIVATION_BYTES / token_bytes).min(tokens);
        let task_strips = task_strips(products * rows.div_ceil(STRIP), STRIP * matrix.columns * task_tokens);
        for first_token in (0..tokens).step_by(task_tokens) {
            for part in &matrix.parts {
                let mut rest = 0..part.rows.div_ceil(STRIP);
                while !rest.is_empty() {
                    if tasks.room == 0 {
                        tasks.starts.push(tasks.all.len());
                        tasks.room = task_strips;
                    }
                    let strips = rest.start..rest.end.min(rest.start + tasks.room);
                    tasks.room -= strips.len().next_multiple_of(tile::STREAMS);
                    rest.start = strips.end;
                    let tokens = first_token..tokens.min(first_token + task_tokens);
                    tasks.all.push((
                        Task { part, strips, tokens, out, bias, residual, out_width: rows },
                        self,
                        rounded,
                    ));
                }
            }
        }
    }
}

/// How many of `strips`, each of `products` multiplications, make a run of tasks.
fn task_strips(strips: usize, products: usize) -> usize {
    let share = strips.div_ceil(pool::threads());
    let cuts = (share * products / CUT_PRODUCTS).clamp(1, TASKS_PER_THREAD);
    share.div_ceil(cuts).max(TASK_PRODUCTS.div_ceil(products)).next_multiple_of(tile::STREAMS)
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtypes: Vec<_> = self.parts.iter().map(|part| part.dtype).collect();
        write!(f, "Matrix {dtypes:?} [{}, {}]", self.rows(), self.columns)
    }
}

impl Part {
    fn new(arena: &Arena, tensor: &RawTensor, first_row: usize) -> Self {
        let (dtype, rows, columns) = (tensor.dtype(), tensor.rows(), tensor.columns());
        let strip_bytes = Matrix::bytes(dtype, STRIP, columns);
        let mut strips = arena.take(Matrix::bytes(dtype, rows, columns));
        strips.par_chunks_mut(strip_bytes).enumerate().for_each(|(index, strip)| {
            for (lane, row) in (index * STRIP..rows).take(STRIP).enumerate() {
                match Layout::of(dtype) {
                    Some(layout) => layout.write_row(tensor.row(row), lane, strip),
                    None => dense::write_row(dtype, tensor.row(row), lane, strip),
                }
            }
        });
        Self { dtype, first_row, rows, strips, strip_bytes }
    }

    #[inline(always)]
    fn strip(&self, index: usize) -> &[u8] {
        &self.strips[index * self.strip_bytes..][..self.strip_bytes]
    }
}

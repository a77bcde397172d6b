//! Weight matrices on the card, and their products with activations.

mod block;
pub(crate) mod encode;
pub(crate) mod gather;
pub(crate) mod halves;
mod input;
mod lookup;
pub(crate) mod output;
pub(crate) mod tiled;
pub(crate) mod vector;

use cubecl::bytes::Bytes;
use cubecl::server::Handle;
use portfire_core::{DType, RawTensor};

use crate::gpu::Gpu;
use block::{RowsLaunch, rows_argument};
pub use input::{Input, Transform};
pub use output::Addends;
use output::Destination;
use portfire_layout::Layout;

/// Bounds the host memory that repacking takes, and keeps every index within 32 bits.
pub(crate) const MAX_PART_BYTES: usize = 256 << 20;

/// Rows of weights, in their blocks.
pub struct Matrix {
    gpu: Gpu,
    parts: Vec<Part>,
    rows: usize,
    columns: usize,
}

/// Rows `first..first + rows`, of one type and in one buffer.
pub(crate) struct Part {
    pub bytes: Handle,
    pub layout: Layout,
    pub first: usize,
    pub rows: usize,
    /// That have those rows there, one after another.
    pub matrices: usize,
}

impl Part {
    fn argument(&self) -> RowsLaunch {
        rows_argument(&self.bytes, self.matrices, self.rows, self.layout)
    }
}

impl Matrix {
    /// Stacks the rows of `tensors`, which are F16 or of block types, and equally wide.
    pub fn new(gpu: &Gpu, tensors: &[RawTensor]) -> Self {
        let columns = tensors[0].columns();
        assert!(tensors.iter().all(|tensor| tensor.columns() == columns), "stacked tensors differ in width");
        let mut matrix = Self { gpu: gpu.clone(), parts: Vec::new(), rows: 0, columns };
        for run in tensors.chunk_by(|a, b| a.dtype() == b.dtype()) {
            matrix.append(run);
        }
        matrix
    }

    /// The card's memory that such a tensor takes.
    pub fn bytes(dtype: DType, rows: usize, columns: usize) -> usize {
        rows * Layout::new(dtype, columns).row_bytes()
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Adds tensors of one type, in as few parts as the limits allow.
    fn append(&mut self, tensors: &[RawTensor]) {
        let layout = Layout::new(tensors[0].dtype(), self.columns);
        let total: usize = tensors.iter().map(RawTensor::rows).sum();
        let part_rows = (MAX_PART_BYTES.min(self.gpu.allocation_limit()) / layout.row_bytes())
            .clamp(1, vector::most_rows(&self.gpu));
        for start in (0..total).step_by(part_rows) {
            let rows = part_rows.min(total - start);
            let mut bytes = vec![0; rows * layout.row_bytes()];
            let mut tensor_start = 0;
            for tensor in tensors {
                let (from, to) = (start.max(tensor_start), (start + rows).min(tensor_start + tensor.rows()));
                if from < to {
                    let out =
                        &mut bytes[(from - start) * layout.row_bytes()..(to - start) * layout.row_bytes()];
                    layout.repack(tensor, from - tensor_start, out);
                }
                tensor_start += tensor.rows();
            }
            let bytes = self.gpu.client.create(Bytes::from_bytes_vec(bytes));
            self.parts.push(Part { bytes, layout, first: self.rows, rows, matrices: 1 });
            self.rows += rows;
        }
    }

    /// `input × selfᵀ + addends`: a row of f32 for each token.
    pub fn matmul(&self, input: Input, addends: Addends) -> Handle {
        assert_eq!(input.width, self.columns, "the input's width differs from the matrix's");
        let (gpu, tokens) = (&self.gpu, input.tokens);
        let values = gpu.floats(tokens * self.rows);
        let out = Destination { addends, ..Destination::whole(&values, tokens, self.rows) };
        if tokens > vector::MAX_TOKENS {
            let x = halves::launch(gpu, input, tokens.next_multiple_of(tiled::tile_for(gpu, tokens).tokens));
            for part in &self.parts {
                let out = Destination { first: part.first, factors: Some(&x.factors), ..out };
                tiled::launch(gpu, part, &x.values, out);
            }
            return values;
        }
        let encoding = |part: &Part| vector::encoding(part.layout);
        for parts in self.parts.chunk_by(|a, b| encoding(a) == encoding(b)) {
            let x = encode::launch(gpu, input, encoding(&parts[0]), tokens.next_power_of_two());
            for part in parts {
                vector::launch(gpu, part, &x, Destination { first: part.first, ..out });
            }
        }
        values
    }

    /// The rows that `tokens` 32-bit `ids` name, as f32. An id past the last row leaves its row unwritten.
    pub fn lookup(&self, ids: &Handle, tokens: usize) -> Handle {
        let out = self.gpu.floats(tokens * self.columns);
        for part in &self.parts {
            lookup::launch(&self.gpu, part, ids, tokens, self.columns, &out);
        }
        out
    }
}

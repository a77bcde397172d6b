//! Weight matrices on the card, and their products with activations.

pub(crate) mod activate;
mod block;
pub(crate) mod cooperative;
mod dot;
pub(crate) mod encode;
mod few;
pub(crate) mod gather;
pub(crate) mod halves;
mod input;
mod lookup;
mod narrow;
pub(crate) mod output;
mod part;
pub(crate) mod picks;
pub(crate) mod resident;
mod slab;
pub(crate) mod tiled;
pub(crate) mod vector;
mod warpgroups;

use cubecl::bytes::Bytes;
use cubecl::server::Handle;
use portfire_core::{Activation, DType, RawTensor};

use crate::gpu::Gpu;
use halves::Order;
pub use input::{Input, Transform};
pub use output::Addends;
use output::Destination;
pub(crate) use part::Part;
use portfire_layout::Layout;
use resident::Matrices;
use warpgroups::Partition;

/// Bounds the host memory that repacking takes, and keeps every index within 32 bits.
pub(crate) const MAX_PART_BYTES: usize = 256 << 20;

/// Rows of weights, in their blocks.
pub struct Matrix {
    gpu: Gpu,
    parts: Vec<Part>,
    rows: usize,
    columns: usize,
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
        let values = self.gpu.floats(input.tokens * self.rows);
        self.multiply(input, Destination { addends, ..Destination::whole(&values, input.tokens, self.rows) });
        values
    }

    /// Whether `gated` can be called: a gate's two rows must lie in one buffer.
    pub fn can_gate(&self) -> bool {
        self.parts.len() == 1 && self.rows.is_multiple_of(2)
    }

    /// `activation(gate) * up`, where `[gate, up]` is `input × selfᵀ`.
    pub fn gated(&self, input: Input, activation: Activation) -> Handle {
        assert!(self.can_gate());
        let values = self.gpu.floats(input.tokens * self.rows / 2);
        let out = Destination::whole(&values, input.tokens, self.rows / 2);
        self.multiply(input, Destination { gate: Some(activation), ..out });
        values
    }

    fn multiply(&self, input: Input, out: Destination) {
        assert_eq!(input.width, self.columns, "the input's width differs from the matrix's");
        if input.tokens <= self.gpu.tuning.vector_tokens.min(vector::MAX_TOKENS) {
            self.by_vectors(input, out);
        } else {
            self.by_tiles(input, out);
        }
    }

    fn by_vectors(&self, input: Input, out: Destination) {
        let (gpu, encoding) = (&self.gpu, |part: &Part| vector::encoding(part.layout));
        for parts in self.parts.chunk_by(|a, b| encoding(a) == encoding(b)) {
            if let Some(tile) = resident::tile_for(gpu, parts[0].layout, input.tokens, 1) {
                for part in parts {
                    resident::launch(gpu, tile, part, input, Matrices::One, out.starting_at(part.first));
                }
            } else if parts.iter().all(|part| narrow::serves(part, input, &out)) {
                parts.iter().for_each(|part| narrow::launch(gpu, part, input, out.starting_at(part.first)));
            } else {
                let x = encode::launch(gpu, input, encoding(&parts[0]), input.tokens.next_power_of_two());
                parts.iter().for_each(|part| vector::launch(gpu, part, &x, out.starting_at(part.first)));
            }
        }
    }

    fn by_tiles(&self, input: Input, out: Destination) {
        let (gpu, tokens) = (&self.gpu, input.tokens);
        let each_part = |room, order, launch: &dyn Fn(usize, &Part, &Handle, Destination)| {
            let x = halves::launch(gpu, input, room, order);
            for (index, part) in self.parts.iter().enumerate() {
                launch(
                    index,
                    part,
                    &x.values,
                    Destination { factors: Some(&x.factors), ..out.starting_at(part.first) },
                );
            }
        };
        if let Some(tile) = few::tile_for(gpu, &self.parts, tokens) {
            return each_part(tokens, Order::Strips, &|_, part, x, out| few::launch(gpu, tile, part, x, out));
        }
        let partitions: Vec<_> =
            self.parts.iter().filter_map(|part| Partition::quickest(gpu, part, tokens)).collect();
        match partitions.iter().map(|partition| tokens.next_multiple_of(partition.tile_tokens())).max() {
            Some(room) => each_part(room, Order::Swizzled, &|index, part, x, out| {
                warpgroups::launch(gpu, partitions[index], part, x, room, out)
            }),
            None => {
                let room = tokens.next_multiple_of(tiled::tile_for(gpu, tokens));
                each_part(room, Order::Rows, &|_, part, x, out| tiled::launch(gpu, part, x, out));
            }
        }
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

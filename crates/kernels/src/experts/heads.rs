//! A matrix for each head. They are multiplied as experts that every token takes.

use cubecl::bytes::Bytes;
use cubecl::server::Handle;
use portfire_core::RawTensor;
use portfire_layout::Layout;

use super::{Placed, Routes, matmul};
use crate::gpu::Gpu;
use crate::linear::Part;
use crate::linear::output::Destination;
use crate::linear::resident::{self, Matrices};
use crate::{Input, Transform};

pub struct HeadMatrices {
    gpu: Gpu,
    part: Part,
    placed: Placed,
    columns: usize,
}

impl HeadMatrices {
    /// `stack` is `[heads, rows, columns]`, in F16 or a block type.
    pub fn new(gpu: &Gpu, stack: &RawTensor) -> Self {
        let (heads, layout) = (stack.shape()[0], Layout::new(stack.dtype(), stack.columns()));
        let mut bytes = vec![0; stack.rows() * layout.row_bytes()];
        assert!(bytes.len() <= u32::MAX as usize, "the heads' matrices outgrow a 32-bit index");
        layout.repack(stack, 0, &mut bytes);
        let bytes = gpu.client.create(Bytes::from_bytes_vec(bytes));
        let part = Part { bytes, layout, first: 0, rows: stack.rows() / heads, matrices: heads };
        Self {
            gpu: gpu.clone(),
            part,
            placed: Placed::in_order(gpu, heads, 0..heads),
            columns: stack.columns(),
        }
    }

    /// Of all heads together.
    pub fn rows(&self) -> usize {
        self.part.matrices * self.part.rows
    }

    /// A token's row has each head's values in turn, in `values` and in the result. In `values` they follow `skip` others.
    pub fn matmul(&self, values: &Handle, tokens: usize, skip: usize) -> Handle {
        let (gpu, heads) = (&self.gpu, self.part.matrices);
        let input =
            Input { values, tokens: tokens * heads, width: self.columns, transform: Transform::Skip(skip) };
        if let Some(tile) =
            resident::tile_for(gpu, self.part.layout, 1, 1).filter(|_| tokens <= gpu.tuning.vector_tokens)
        {
            let products = gpu.floats(tokens * self.rows());
            let out = Destination::whole(&products, input.tokens, self.part.rows);
            resident::launch(gpu, tile, &self.part, input, Matrices::Heads, out);
            return products;
        }
        matmul(
            gpu,
            std::slice::from_ref(&self.part),
            input,
            &Routes::to_all(gpu, tokens, heads),
            &self.placed,
            None,
        )
    }
}

//! A run of a matrix's rows.

use cubecl::server::Handle;
use portfire_layout::Layout;

use super::block::{RowsLaunch, rows_argument};
use crate::gpu::Gpu;
use crate::target::Isa;

/// Rows `first..first + rows`, of one type and in one buffer.
#[derive(Clone)]
pub struct Part {
    pub bytes: Handle,
    pub layout: Layout,
    pub first: usize,
    pub rows: usize,
    /// That have those rows there, one after another.
    pub matrices: usize,
}

impl Part {
    pub(super) fn argument(&self, is_paired: bool) -> RowsLaunch {
        rows_argument(&self.bytes, [self.matrices, self.rows], self.layout, is_paired, Isa::Portable)
    }

    /// For a kernel that asks for its weights well ahead of their use.
    pub(super) fn streamed(&self, is_paired: bool, gpu: &Gpu) -> RowsLaunch {
        rows_argument(&self.bytes, [self.matrices, self.rows], self.layout, is_paired, gpu.target.isa)
    }
}

//! One expert's three matrices, in as few buffers as their types allow.

use std::ops::Range;

use portfire_core::{DType, Deferred, Result};
use rayon::prelude::*;

use crate::Layout;

/// The gate, up and down projections, still in their files.
pub type StoredExpert = [Deferred; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertForm {
    /// Of the gate, up and down projections.
    pub dtypes: [DType; 3],
    pub width: usize,
    pub inner: usize,
}

/// Rows of one type. A buffer holds this piece of many experts, one after another.
#[derive(Clone, Debug)]
pub struct Piece {
    pub layout: Layout,
    pub rows: usize,
    /// Which of the three projections.
    pub matrices: Range<usize>,
}

impl ExpertForm {
    /// The last is the down projection.
    pub fn pieces(self) -> Vec<Piece> {
        let piece = |matrices: Range<usize>, rows, columns| Piece {
            layout: Layout::new(self.dtypes[matrices.start], columns),
            rows: matrices.len() * rows,
            matrices,
        };
        let (up, down) =
            (|matrices| piece(matrices, self.inner, self.width), piece(2..3, self.width, self.inner));
        if self.dtypes[0] == self.dtypes[1] { vec![up(0..2), down] } else { vec![up(0..1), up(1..2), down] }
    }

    pub fn bytes(self) -> usize {
        self.pieces().iter().map(Piece::bytes).sum()
    }
}

impl Piece {
    pub fn bytes(&self) -> usize {
        self.rows * self.layout.row_bytes()
    }

    /// Writes this piece of each of `experts` into `out`, which is as long as they are.
    pub fn fill(&self, experts: &[StoredExpert], out: &mut [u8]) -> Result<()> {
        let count = self.matrices.len();
        out.par_chunks_mut(self.bytes() / count).enumerate().try_for_each(|(index, out)| {
            let stored = &experts[index / count][self.matrices.start + index % count];
            out.fill(0);
            self.layout.repack(&stored()?.into_type(self.layout.dtype)?, 0, out);
            Ok(())
        })
    }
}

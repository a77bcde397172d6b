//! The way out for a tile's sums. They turn round in shared memory, so that neighbouring units write neighbouring values.

use cubecl::prelude::*;

use super::gather::{Gather, Job, input_row};
use super::output::{Output, arity};
use crate::chunk::{Chunk, Floats};

/// Tokens whose residuals a unit asks for at once.
const BURST: usize = 16;

/// Sums for all of a cube's rows and some of its tokens, as `[row][token]`.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Slab {
    pub rows: usize,
    pub tokens: usize,
    pub units: usize,
}

impl Slab {
    /// In chunks, padded to part the rows' banks.
    pub fn stride(self) -> usize {
        self.tokens / 4 + 1
    }

    pub fn chunks(self) -> usize {
        self.rows * self.stride()
    }
}

/// The slab begins at the tile's token number `first`. Each split has its own layer of `tokens` in `out`.
#[cube]
pub fn write_slab(
    shared: &[Chunk],
    first: usize,
    gather: &ComptimeOption<Gather>,
    job: &Job,
    out: &mut Output,
    tokens: usize,
    rows: usize,
    #[comptime] slab: Slab,
) {
    let (arity, burst) = comptime!((arity(out.gate), BURST.min(slab.tokens)));
    let columns = comptime!(slab.rows / arity);
    for i in range_stepped(UNIT_POS as usize, comptime!(columns * slab.tokens / burst), comptime!(slab.units))
    {
        let (own_column, in_slab) = (i % columns, i / columns * burst);
        let (column, own_token) = (CUBE_POS_Y as usize * columns + own_column, first + in_slab);
        if column * arity < rows && own_token < job.count {
            let mut values = Sequence::<f32>::new();
            #[unroll]
            for quad in 0..comptime!(burst / 4) {
                let at = own_column * comptime!(arity * slab.stride()) + in_slab / 4 + quad;
                let first = Floats::reinterpret(shared[at]);
                let last = Floats::reinterpret(shared[at + comptime!((arity - 1) * slab.stride())]);
                #[unroll]
                for e in 0..4usize {
                    let token =
                        job.output_row(gather, (own_token + comptime!(4 * quad + e)).min(job.count - 1));
                    let factor = out.factor(input_row(gather, token));
                    let value = out.joined(first.extract(e) * factor, last.extract(e) * factor);
                    values.push(value + out.addend(token, column));
                }
            }
            #[unroll]
            for e in 0..burst {
                if own_token + e < job.count {
                    let token = job.output_row(gather, own_token + e);
                    out.store(CUBE_POS_Z as usize * tokens + token, column, *values.index(e));
                }
            }
        }
    }
}

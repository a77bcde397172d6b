//! Copies from global to shared memory that overlap the arithmetic between their start and their end.

use cubecl::prelude::*;

use crate::chunk::Chunk;
use crate::target::Isa;
use crate::vendor::{await_copies, start_copy};

/// One unit's copies in flight. NVIDIA copies directly; elsewhere the chunks wait in registers.
#[derive(CubeType)]
pub struct Stage {
    held: Array<Chunk>,
    places: Array<usize>,
    #[cube(comptime)]
    count: usize,
    #[cube(comptime)]
    direct: bool,
}

#[cube]
impl Stage {
    pub fn new(#[comptime] count: usize, #[comptime] isa: Isa) -> Stage {
        let direct = comptime!(isa == Isa::Nvidia);
        Stage {
            held: Array::new(comptime!(count.max(1))),
            places: Array::new(comptime!(count.max(1))),
            count,
            direct,
        }
    }

    /// Starts copy number `index`. No unit may use `shared[to]` until `finish`.
    pub fn start(
        &mut self,
        #[comptime] index: usize,
        source: &[Chunk],
        from: usize,
        shared: &mut [Chunk],
        to: usize,
    ) {
        if comptime!(self.direct) {
            start_copy(source, from, shared, to);
        } else {
            self.held[index] = source[from];
            self.places[index] = to;
        }
    }

    /// Ends the whole cube's copies, with a barrier.
    pub fn finish(&self, shared: &mut [Chunk]) {
        if comptime!(self.direct) {
            await_copies();
        } else {
            #[unroll]
            for index in 0..comptime!(self.count) {
                shared[self.places[index]] = self.held[index];
            }
        }
        sync_cube();
    }
}

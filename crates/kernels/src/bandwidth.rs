//! The card's memory bandwidth: the limit of every kernel that waits on memory.

use std::time::Instant;

use cubecl::prelude::*;
use cubecl::server::ServerError;

use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, slice, units};

const UNITS: usize = 256;
/// Chunks that each unit copies.
const EACH: usize = 8;

/// Bytes read plus bytes written in a second, by the best of a few copies of up to `limit` bytes.
pub fn copy_bandwidth(gpu: &Gpu, limit: usize) -> Result<f64, ServerError> {
    const COPIES: usize = 8;
    let count = (limit.min(gpu.allocation_limit()).min(1 << 30) / (16 * UNITS * EACH)).max(1);
    let words = 4 * count * UNITS * EACH;
    let [from, to] = gpu.client.memory_dedicated_allocation((), |()| [(); 2].map(|()| gpu.floats(words)));
    let mut best = 0f64;
    for _ in 0..4 {
        let start = Instant::now();
        for _ in 0..COPIES {
            let (from, to) = (slice::<u32>(&from, words), slice::<u32>(&to, words));
            // SAFETY: the cubes cover both buffers exactly.
            unsafe { copy::launch_unchecked(&gpu.client, cubes(count, 1, 1), units(UNITS), from, to) };
        }
        // A kernel that failed to compile shows only when its output is read.
        gpu.client.read_one(to.clone().offset_end(4 * words as u64 - 16))?;
        best = best.max((COPIES * 2 * 4 * words) as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best)
}

#[cube(launch_unchecked)]
fn copy(from: &[Chunk], to: &mut [Chunk]) {
    #[unroll]
    for i in 0..EACH {
        let at = (CUBE_POS_X as usize * EACH + i) * UNITS + UNIT_POS as usize;
        to[at] = from[at];
    }
}

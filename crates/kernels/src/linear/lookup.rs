//! Embedding lookup: rows of a matrix, dequantised.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::block::{Rows, f16_at, load_block, minimum, new_blocks, quad, scale, zero_code};
use super::part::Part;
use crate::gpu::{Gpu, cubes, slice, units};
use crate::target::Isa;
use portfire_layout::{BLOCK, Layout, QUAD_ORDER};

const UNITS: usize = 64;

/// Fills the rows of `out` whose token lies in `part`.
pub fn launch(gpu: &Gpu, part: &Part, ids: &Handle, tokens: usize, columns: usize, out: &Handle) {
    let (grid, cube) = (cubes(tokens, part.layout.blocks.div_ceil(UNITS), 1), units(UNITS));
    let (ids, out) = (slice::<u32>(ids, tokens), slice::<f32>(out, tokens * columns));
    let (first, layout, isa) = (part.first as u32, part.layout, gpu.target.isa);
    // SAFETY: only rows of this part are read, and only columns of the token's row are written.
    unsafe {
        lookup::launch_unchecked(
            &gpu.client,
            grid,
            cube,
            part.argument(false),
            ids,
            out,
            first,
            columns,
            layout,
            isa,
        )
    };
}

#[cube(launch_unchecked)]
fn lookup(
    weights: &Rows,
    ids: &[u32],
    out: &mut [f32],
    first: u32,
    #[comptime] columns: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) {
    let (token, block) = (CUBE_POS_X as usize, CUBE_POS_Y as usize * UNITS + UNIT_POS as usize);
    let id = ids[token];
    if id >= first && id - first < weights.count && block < layout.blocks {
        let mut blocks = new_blocks(1usize, layout);
        load_block(weights, (id - first) as usize, block, &mut blocks, 0usize, layout);
        #[unroll]
        for i in 0..BLOCK {
            let column = block * BLOCK + i;
            if comptime!(columns % 128 == 0) || column < columns {
                out[token * columns + column] = weight(&blocks, i, layout, isa);
            }
        }
    }
}

/// In f32, where the products round to f16.
#[cube]
fn weight(
    blocks: &Array<u32>,
    #[comptime] i: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> f32 {
    if comptime!(layout.is_dense()) {
        f16_at(blocks[comptime!(i / 2)], comptime!(i % 2))
    } else {
        let code = (quad(blocks, 0usize, comptime!(i / 4), false, layout, isa)
            >> comptime!(8 * QUAD_ORDER[i % 4] as u32))
            & 255u32;
        let scaled = scale(blocks, 0usize, comptime!(i / 16), layout)
            * (f32::cast_from(code) - comptime!(zero_code(layout)));
        if comptime!(layout.has_minimum()) {
            scaled + minimum(blocks, 0usize, comptime!(i / 16), layout)
        } else {
            scaled
        }
    }
}

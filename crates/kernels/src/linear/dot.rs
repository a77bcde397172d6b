//! A block of quantised weights times a block of activations that `Encoding::Bytes` holds.

use cubecl::prelude::*;
use portfire_layout::Layout;

use super::block::{self, minimum, quad, scale};
use crate::chunk::{Chunk, Floats};
use crate::target::Isa;
use crate::vendor::dot4;

#[cube]
pub fn quantized_dot(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    x: &[Chunk],
    at: usize,
    #[comptime] layout: Layout,
    #[comptime] isa: Isa,
) -> f32 {
    let scales = Floats::reinterpret(x[at + comptime!(2 * layout.blocks)]);
    let mut dots = Array::<i32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let codes = x[at + comptime!(half * layout.blocks)];
        let mut dot = 0i32;
        #[unroll]
        for i in 0..4usize {
            // Codes of under eight bits already fit a signed byte, and their zero is taken off below.
            let weights = quad(blocks, slot, comptime!(4 * half + i), true, layout, isa);
            dot = dot4(weights, codes.extract(i), dot, isa);
        }
        dots[half] = dot;
    }
    let (x_scale, first_sum, second_sum) =
        (scales.extract(0usize), scales.extract(1usize), scales.extract(2usize));
    if comptime!(block::scheme(layout).spans() == 2) {
        scaled(blocks, slot, 0usize, x_scale * f32::cast_from(dots[0]), first_sum, layout)
            + scaled(blocks, slot, 1usize, x_scale * f32::cast_from(dots[1]), second_sum, layout)
    } else {
        scaled(
            blocks,
            slot,
            0usize,
            x_scale * f32::cast_from(dots[0] + dots[1]),
            first_sum + second_sum,
            layout,
        )
    }
}

/// Activations times weights, given their `dot` product with the codes and their own `sum`.
#[cube]
fn scaled(
    blocks: &Array<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    dot: f32,
    sum: f32,
    #[comptime] layout: Layout,
) -> f32 {
    let scale = scale(blocks, slot, half, layout);
    if comptime!(layout.has_minimum()) {
        scale * dot + minimum(blocks, slot, half, layout) * sum
    } else if comptime!(block::has_byte_codes(layout)) {
        scale * dot
    } else {
        scale * (dot - sum * comptime!(layout.zero as f32))
    }
}

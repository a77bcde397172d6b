//! The card's own copy of the experts that it lacks, from pinned host memory.

use cubecl::prelude::*;

use super::{ExpertPool, Placed};
use crate::chunk::Chunk;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::vendor::{follow_previous, read_address};

// Half a megabyte in flight fills any host link, and leaves most of the card to another stream.
const CUBES: usize = 32;
const UNITS: usize = 256;
const EACH: usize = 4;

/// Copies the misses of `placed` into their slots, on `gpu`'s stream.
///
/// # Safety
/// Until the copy is over, `address` must be pinned memory that holds the first piece of each of the layer's
/// experts, then the second, and so on.
pub unsafe fn fetch(gpu: &Gpu, pool: &ExpertPool, placed: &Placed, mut address: u64) {
    assert!(placed.capacity <= pool.slots());
    let mut pieces = SequenceArg::new();
    for part in &pool.parts {
        let bytes = part.rows * part.layout.row_bytes();
        pieces.push(PieceLaunch::new(
            slice::<u32>(&part.bytes, part.matrices * bytes / 4),
            address,
            bytes as u32 / 16,
        ));
        address += (placed.experts * bytes) as u64;
    }
    let count = (pool.form.bytes() / 16).div_ceil(UNITS * EACH).min(CUBES).div_ceil(pool.parts.len());
    let (grid, table, experts) =
        (cubes(count, pool.parts.len(), 1), placed.argument(), placed.experts as u32);
    // SAFETY: the caller vouches for the source, and `Placed` for the experts and their slots.
    unsafe { launch!(gpu, fetch_experts, grid, units(UNITS), table, pieces, experts, gpu.target) };
}

#[derive(CubeLaunch, CubeType)]
struct Piece {
    slots: Box<[Chunk]>,
    address: u64,
    /// Of one expert.
    chunks: u32,
}

/// All pieces at once, so that the link does not rest between them.
#[cube(launch_unchecked, create_dummy_kernel)]
fn fetch_experts(table: &[u32], pieces: &mut Sequence<Piece>, experts: u32, #[comptime] target: Target) {
    follow_previous(target);
    #[unroll]
    for index in 0..pieces.len() {
        if CUBE_POS_Y as usize == index {
            fetch_piece(table, pieces.index_mut(index), experts, target);
        }
    }
}

/// The misses' chunks count as one run.
#[cube]
fn fetch_piece(table: &[u32], piece: &mut Piece, experts: u32, #[comptime] target: Target) {
    let (address, chunks) = (piece.address, piece.chunks);
    let (total, step) = (table[experts as usize] * chunks, CUBE_COUNT_X * CUBE_DIM_X);
    for first in range_stepped(ABSOLUTE_POS_X, total, step * EACH as u32) {
        let mut held = Array::<Chunk>::new(EACH);
        let mut places = Array::<u32>::new(EACH);
        #[unroll]
        for i in 0..EACH {
            let index = first + step * i as u32;
            let index = select(index < total, index, first);
            let (expert, chunk) = (table[(experts + 1 + index / chunks) as usize], index % chunks);
            held[i] = read_address(
                address + (u64::cast_from(expert) * u64::cast_from(chunks) + u64::cast_from(chunk)) * 16,
                comptime!(target.isa),
            );
            places[i] = table[expert as usize] * chunks + chunk;
        }
        #[unroll]
        for i in 0..EACH {
            piece.slots[places[i] as usize] = held[i];
        }
    }
}

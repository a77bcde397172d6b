//! Copying a page, for a beam that parts from another in the middle of it.

use cubecl::prelude::*;

use super::span::ABSENT;
use super::{Batch, Cache, Heads, PAGE, Pattern, Span};
use crate::chunk::Chunk;
use crate::gpu::{cubes, units};

/// Divides a head's chunks in a page.
const UNITS: usize = 128;

pub fn launch(cache: &Cache, batch: &Batch) {
    let (client, heads, keys, values) =
        (&cache.gpu.client, cache.heads, cache.keys.as_chunks(), cache.values.as_chunks());
    let grid = cubes(heads.key_value * heads.page_chunks() / UNITS, batch.shape.spans, 1);
    // SAFETY: `Batch` vouches for both pages, and there is a unit for each chunk of one.
    unsafe {
        fork_page::launch_unchecked(
            client,
            grid,
            units(UNITS),
            keys,
            values,
            batch.argument(),
            heads,
            cache.pattern,
        )
    };
}

#[cube(launch_unchecked)]
fn fork_page(
    keys: &mut [Chunk],
    values: &mut [Chunk],
    table: &[u32],
    #[comptime] heads: Heads,
    #[comptime] pattern: Pattern,
) {
    let span = Span::read(table, CUBE_POS_Y);
    if span.fork != ABSENT {
        let from =
            span.fork as usize * comptime!(heads.key_value * heads.page_chunks()) + ABSOLUTE_POS_X as usize;
        let to = span.page_start(table, span.start / PAGE, 0, heads, pattern) + ABSOLUTE_POS_X as usize;
        let (key, value) = (keys[from], values[from]);
        keys[to] = key;
        values[to] = value;
    }
}

//! The kernel ahead of prefill attention, which turns a step's queries and writes its keys and values to the cache.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use super::fresh::{Fresh, FreshLaunch, Holds, TOKEN_UNITS, fits, spoilt_unless};
use super::pages::{Rounded, Side};
use super::{ABSENT, Batch, Cache, Heads, PAGE, Pattern, Span};
use crate::chunk::{Halves, narrow};
use crate::gpu::{cubes, launch, slice, units};
use crate::target::Target;
use crate::vendor::follow_previous;

/// Tokens in a cube: as many as share a chunk of values.
const TOKENS: usize = 8;
/// Of each head, in a cube.
const DIMS: usize = 2 * TOKEN_UNITS;
/// Query heads that share a unit's sine and cosine, and are loaded together.
const BURST: usize = 4;

/// Key-value heads in a cube.
fn cube_heads(heads: Heads) -> usize {
    (1..=BURST / heads.group()).rfind(|&count| heads.key_value.is_multiple_of(count)).unwrap_or(1)
}

/// Stores the keys and values of the batch's rows, and gives the queries as padded f16.
pub fn launch(cache: &Cache, fresh: FreshLaunch, batch: &Batch) -> Handle {
    let (gpu, heads, rows) = (&cache.gpu, cache.heads, batch.shape.rows);
    let count = rows * heads.query * heads.padded_dim();
    let queries = gpu.client.empty(count * size_of::<f16>());
    let grid =
        cubes(rows.div_ceil(TOKENS) * heads.padded_dim() / DIMS, heads.key_value / cube_heads(heads), 1);
    let (table, rows, spans) = (batch.argument(), rows as u32, batch.shape.spans as u32);
    let (cube, out) = (units(TOKENS * TOKEN_UNITS), slice::<f16>(&queries, count));
    // SAFETY: `Batch` vouches for its rows and pages.
    unsafe {
        launch!(gpu, rotate, grid, cube, fresh, table, out, rows, spans, heads, cache.pattern, gpu.target)
    };
    queries
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn rotate(
    fresh: &mut Fresh,
    table: &[u32],
    queries: &mut [Halves],
    rows: u32,
    spans: u32,
    #[comptime] heads: Heads,
    #[comptime] pattern: Pattern,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (parts, count, holds) = comptime!((heads.padded_dim() / DIMS, cube_heads(heads), fresh.holds));
    let (cube, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let own_row = cube / parts * TOKENS + unit / TOKEN_UNITS;
    let row = own_row.min(rows as usize - 1);
    let span = Span::of_row(table, spans, row);
    // Decode attention stores a lone token itself.
    let fewest = comptime!(usize::from(matches!(holds, Holds::All | Holds::Queries)));
    let is_real = own_row < span.first_row + span.tokens && span.tokens > fewest;
    let (position, first_head) = (span.start + row - span.first_row, CUBE_POS_Y as usize * count);
    let pair = fresh.pair(cube % parts * TOKEN_UNITS + unit % TOKEN_UNITS, table, &span, position);

    let query_heads = comptime!(if holds == Holds::KeysAndValues { 0 } else { count * heads.group() });
    let mut turned = Sequence::<Halves>::new();
    #[unroll]
    for i in 0..query_heads {
        let (first, second) = fresh.query(row, first_head * comptime!(heads.group()) + i, &pair, heads);
        turned.push(narrow(spoilt_unless(fits(first) && fits(second), first), second));
    }
    if comptime!(holds != Holds::Queries) {
        let mut keys = Sequence::<Rounded>::new();
        let mut values = Sequence::<Rounded>::new();
        #[unroll]
        for i in 0..count {
            let (key, value) = fresh.entry(row, first_head + i, &pair, heads, TOKENS * TOKEN_UNITS);
            keys.push(key);
            values.push(value);
        }
        let mut page = comptime!(ABSENT as usize).runtime();
        if is_real {
            page = span.page_start(table, position / PAGE, first_head, heads, pattern);
            #[unroll]
            for i in 0..count {
                let (page, slot) = (page + comptime!(i * heads.page_chunks()), position % PAGE);
                fresh.keys.store(page, slot, pair.place, keys.index(i), Side::Keys, heads);
                if comptime!(heads.is_quantized) {
                    fresh.values.store(page, slot, pair.place, values.index(i), Side::Values, heads);
                }
            }
        }
        if comptime!(!heads.is_quantized) {
            store_values(fresh, &values, page, position % PAGE, cube % parts * DIMS, heads);
        }
    }
    if is_real {
        let at =
            (row * heads.query + first_head * comptime!(heads.group())) * comptime!(heads.padded_dim() / 2);
        #[unroll]
        for i in 0..query_heads {
            queries[at + pair.place / 2 + comptime!(i * heads.padded_dim() / 2)] = *turned.index(i);
        }
    }
}

/// Turns the cube's values round in shared memory, since in a page neighbouring ones belong to neighbouring tokens.
#[cube]
fn store_values(
    fresh: &mut Fresh,
    values: &Sequence<Rounded>,
    page: usize,
    slot: usize,
    first_dim: usize,
    #[comptime] heads: Heads,
) {
    // Padded, to part the tokens' banks.
    let (stride, count) = comptime!((DIMS + 4, cube_heads(heads)));
    let mut shared = Shared::<[f32]>::new_slice(comptime!(count * TOKENS * stride));
    let mut places = Shared::<[usize]>::new_slice(comptime!(2 * TOKENS));
    let unit = UNIT_POS as usize;
    let (token, pair) = (unit / TOKEN_UNITS, unit % TOKEN_UNITS);
    #[unroll]
    for i in 0..count {
        let at = (i * TOKENS + token) * stride + 2 * pair;
        shared[at] = values.index(i).first;
        shared[at + 1] = values.index(i).second;
    }
    if pair == 0 {
        places[2 * token] = page;
        places[2 * token + 1] = slot;
    }
    sync_cube();
    let (token, dim) = (unit % TOKENS, unit / TOKENS);
    let (page, slot) = (places[2 * token], places[2 * token + 1]);
    if page != comptime!(ABSENT as usize) {
        #[unroll]
        for i in 0..comptime!(2 * count) {
            let (head, dim) = (comptime!(i / 2), dim + comptime!(i % 2 * TOKEN_UNITS));
            let value = shared[(head * TOKENS + token) * stride + dim];
            fresh.values.store_value(
                page + comptime!(head * heads.page_chunks()),
                slot,
                first_dim + dim,
                value,
                heads,
            );
        }
    }
}

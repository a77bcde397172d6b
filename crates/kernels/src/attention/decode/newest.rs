//! The new token in decode attention: its queries, key and value are rotated into shared memory, and the last two stored.

use cubecl::prelude::*;

use super::config::DecodeConfig;
use crate::attention::fresh::{Fresh, Pair};
use crate::attention::{PAGE, Span};

/// This unit's pairs of a head: one, unless the cube has fewer units than a head has pairs.
#[cube]
pub fn own_pairs(
    fresh: &Fresh,
    table: &[u32],
    span: &Span,
    #[comptime] config: DecodeConfig,
) -> Sequence<Pair> {
    let (units, count) = comptime!((config.units(), config.dim() / 2));
    let mut pairs = Sequence::<Pair>::new();
    #[unroll]
    for round in 0..comptime!(count.div_ceil(units)) {
        pairs.push(fresh.pair((round * units + UNIT_POS as usize) % count, table, span, span.start));
    }
    pairs
}

/// `newest` gets a pair of the queries, of the key and of the value. Units with the same pair take different queries.
#[cube]
pub fn prepare(
    fresh: &mut Fresh,
    newest: &mut [f32],
    table: &[u32],
    span: &Span,
    pair: &Pair,
    #[comptime] config: DecodeConfig,
) {
    let (heads, pattern, queries, dim) =
        comptime!((config.heads, config.pattern, config.queries, config.dim()));
    let (first_query, set) = (CUBE_POS_X as usize * queries, UNIT_POS as usize / comptime!(dim / 2));
    let (head, sets) = (first_query / comptime!(heads.group()), comptime!((2 * config.units() / dim).max(1)));
    let each = comptime!(queries.div_ceil(sets));
    let mut own = Array::<f32>::new(comptime!(2 * each));
    #[unroll]
    for i in 0..each {
        let (first, second) =
            fresh.query(span.first_row, first_query + (i * sets + set).min(queries - 1), pair, heads);
        own[2 * i] = first;
        own[2 * i + 1] = second;
    }
    if comptime!(!pattern.is_cross) {
        let (key, value) = fresh.entry(span.first_row, head, pair, heads, comptime!(config.units()));
        if set == 0 {
            // Rounded as the cache will hold them, so that a token counts the same now as later.
            let (first_key, second_key) = key.values();
            let (first_value, second_value) = value.values();
            newest[queries * dim + pair.place] = first_key;
            newest[queries * dim + pair.place + 1] = second_key;
            newest[(queries + 1) * dim + pair.place] = first_value;
            newest[(queries + 1) * dim + pair.place + 1] = second_value;
            if CUBE_POS_Y == 0 && first_query % comptime!(heads.group()) == 0 {
                let page = span.page_start(table, span.start / PAGE, head, heads, pattern);
                fresh.store(page, span.start % PAGE, pair, &key, &value, heads);
            }
        }
    }
    #[unroll]
    for i in 0..each {
        let query = i * sets + set;
        if set < sets && query < queries {
            newest[query * dim + pair.place] = own[2 * i];
            newest[query * dim + pair.place + 1] = own[2 * i + 1];
        }
    }
}

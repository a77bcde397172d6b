//! Online softmax: a few queries meet a block of keys at a time, and no more scores than that exist.

use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::pages::{Block, KEYS, Pages};
use super::{Heads, Sequence};
use crate::memory::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// A tile of 3 queries by 4 vectors, and its operands, fill 16 registers.
const TILE_QUERIES: usize = 3;
const TILE_VECTORS: usize = KEYS / LANES;

/// Some queries of one sequence that share a head of keys and values. No two tasks have the same query.
pub struct Task<'a> {
    pub pages: &'a Pages,
    pub heads: Heads,
    pub sequence: Sequence<'a>,
    /// The sequence's first row in `out`.
    pub first_token: usize,
    pub head: usize,
    /// Counted token by token, and within a token over the query heads of the group.
    pub queries: Range<usize>,
    pub scale: f32,
    pub window: usize,
    /// Holds the rotated queries, until their results replace them.
    pub out: &'a Disjoint<'a, f32>,
}

/// A query's softmax so far. Weights are relative to the score `max`.
struct Query<'a, S: Simd> {
    elements: &'a mut [f32],
    visible: Range<usize>,
    max: f32,
    weight_sums: S::Floats,
    weighted_values: &'a mut [S::Floats],
}

impl Kernel for &Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Heads { query: query_heads, key_value, dim } = self.heads;
        let (group, vectors) = (query_heads / key_value, dim.div_ceil(LANES));
        let mut sums = vec![s.splat(0.0); self.queries.len() * vectors];
        let mut queries = Vec::with_capacity(self.queries.len());
        for (index, weighted_values) in self.queries.clone().zip(sums.chunks_exact_mut(vectors)) {
            let (token, head) = (index / group, self.head * group + index % group);
            let start = ((self.first_token + token) * query_heads + head) * dim;
            // SAFETY: this head of this token is a query of this task alone.
            let elements = unsafe { self.out.slice(start..start + dim) };
            elements.iter_mut().for_each(|element| *element *= self.scale);
            let end = self.sequence.start + token + 1;
            let visible = end.saturating_sub(self.window)..end;
            queries.push(Query {
                elements,
                visible,
                max: f32::MIN,
                weight_sums: s.splat(0.0),
                weighted_values,
            });
        }

        let (mut position, end) = (queries[0].visible.start, queries[queries.len() - 1].visible.end);
        while position < end {
            let block = self.pages.block(self.sequence.pages, position, self.head);
            for tile in queries.chunks_mut(TILE_QUERIES) {
                // Queries go together only where they see the same keys: a zero weight would not hide a NaN.
                let together = tile[0].slots(&block) == tile[tile.len() - 1].slots(&block);
                match tile.len() {
                    TILE_QUERIES if together => absorb::<S, TILE_QUERIES>(s, tile, &block),
                    2 if together => absorb::<S, 2>(s, tile, &block),
                    _ => {
                        for query in tile.chunks_mut(1) {
                            absorb::<S, 1>(s, query, &block);
                        }
                    }
                }
            }
            position = block.positions.end;
        }

        for query in queries {
            let inverse = s.sum_lanes(query.weight_sums).recip();
            for (out, sum) in query.elements.iter_mut().zip(cast_slice::<_, f32>(query.weighted_values)) {
                *out = sum * inverse;
            }
        }
    }
}

impl<S: Simd> Query<'_, S> {
    /// The slots of `block` that this query sees.
    #[inline(always)]
    fn slots(&self, block: &Block) -> Range<usize> {
        let Range { start, end } = block.positions;
        let slot = |position: usize| position.max(start).min(end) - start;
        slot(self.visible.start)..slot(self.visible.end)
    }

    /// Turns a block's scores into weights, and rescales the sums if the maximum has grown.
    #[inline(always)]
    fn weigh(&mut self, s: S, mut scores: [S::Floats; TILE_VECTORS], slots: &Range<usize>) -> [f32; KEYS] {
        if slots.len() < KEYS {
            let mut masked: [f32; KEYS] = cast(scores);
            masked[..slots.start].fill(f32::NEG_INFINITY);
            masked[slots.end..].fill(f32::NEG_INFINITY);
            scores = cast(masked);
        }
        let max = s.max_lane(s.max(s.max(scores[0], scores[1]), s.max(scores[2], scores[3])));
        if max > self.max {
            let shrink = s.exp(s.splat(self.max - max));
            self.weight_sums = s.mul(self.weight_sums, shrink);
            for sum in self.weighted_values.iter_mut() {
                *sum = s.mul(*sum, shrink);
            }
            self.max = max;
        }
        for score in &mut scores {
            *score = s.exp(s.add(*score, s.splat(-self.max)));
            self.weight_sums = s.add(self.weight_sums, *score);
        }
        cast(scores)
    }
}

/// Adds a block to the softmax of `Q` queries that see the same slots of it.
#[inline(always)]
fn absorb<S: Simd, const Q: usize>(s: S, queries: &mut [Query<S>], block: &Block) {
    let queries = &mut queries[..Q];
    let slots = queries[0].slots(block);
    if slots.is_empty() {
        return;
    }
    let scores = scores::<S, Q>(s, queries, block);
    let mut weights = [[0.0; KEYS]; Q];
    for q in 0..Q {
        weights[q] = queries[q].weigh(s, scores[q], &slots);
    }
    let vectors = queries[0].weighted_values.len();
    for tile in 0..vectors / TILE_VECTORS {
        add_values::<S, Q, TILE_VECTORS>(s, queries, &weights, block, &slots, tile * TILE_VECTORS);
    }
    for vector in vectors - vectors % TILE_VECTORS..vectors {
        add_values::<S, Q, 1>(s, queries, &weights, block, &slots, vector);
    }
}

#[inline(always)]
fn scores<S: Simd, const Q: usize>(
    s: S,
    queries: &[Query<S>],
    block: &Block,
) -> [[S::Floats; TILE_VECTORS]; Q] {
    let dim = block.keys.len();
    let mut elements = [&[][..]; Q];
    for q in 0..Q {
        elements[q] = &queries[q].elements[..dim];
    }
    let mut scores = [[s.splat(0.0); TILE_VECTORS]; Q];
    for i in 0..dim {
        for vector in 0..TILE_VECTORS {
            let keys = s.widen_f16(block.keys[i][vector]);
            for q in 0..Q {
                scores[q][vector] = s.mul_add(keys, s.splat(elements[q][i]), scores[q][vector]);
            }
        }
    }
    scores
}

/// Adds `V` vectors of the values in `slots`, from vector `first` on.
#[inline(always)]
fn add_values<S: Simd, const Q: usize, const V: usize>(
    s: S,
    queries: &mut [Query<S>],
    weights: &[[f32; KEYS]; Q],
    block: &Block,
    slots: &Range<usize>,
    first: usize,
) {
    let vectors = block.values.len() / KEYS;
    let mut sums = [[s.splat(0.0); V]; Q];
    for slot in slots.start..slots.end.min(KEYS) {
        let values = &block.values[slot * vectors + first..][..V];
        for vector in 0..V {
            let values = s.widen_f16(values[vector]);
            for q in 0..Q {
                sums[q][vector] = s.mul_add(values, s.splat(weights[q][slot]), sums[q][vector]);
            }
        }
    }
    for q in 0..Q {
        let totals = &mut queries[q].weighted_values[first..][..V];
        for vector in 0..V {
            totals[vector] = s.add(totals[vector], sums[q][vector]);
        }
    }
}

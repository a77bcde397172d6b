//! The norms and rotary positions of queries and keys, and the write to the cache. Where `n` pairs turn,
//! value `i` of a head pairs with value `i + n`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use super::{Batch, Cache, HeadNorms, Heads, PAGE, Pattern, Span};
use crate::gpu::{cubes, slice, units};
use crate::team::{Fold, across_team};

/// Neighbouring units that work on one token.
const TOKEN_UNITS: usize = 16;

/// What a new row holds. Cross-attention gets its keys and values once, and then only queries.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Holds {
    All,
    Queries,
    KeysAndValues,
}

impl Holds {
    /// The heads of queries, and those of keys or of values.
    fn heads(self, heads: Heads) -> (usize, usize) {
        (
            heads.query * usize::from(self != Self::KeysAndValues),
            heads.key_value * usize::from(self != Self::Queries),
        )
    }

    fn width(self, heads: Heads) -> usize {
        let (queries, keys) = self.heads(heads);
        (queries + 2 * keys) * heads.dim
    }
}

/// A step's new rows, and the cache that their keys and values go to.
#[derive(CubeLaunch, CubeType)]
pub struct Fresh {
    joined: Box<[f32]>,
    turns: Box<[u32]>,
    keys: Box<[f16]>,
    values: Box<[f16]>,
    query_norm: ComptimeOption<Box<[f32]>>,
    key_norm: ComptimeOption<Box<[f32]>>,
    epsilon: f32,
    rotary_factor: f32,
    scale: f32,
    #[cube(comptime)]
    holds: Holds,
    #[cube(comptime)]
    pairs: usize,
    /// Lanes that sum a head's squares.
    #[cube(comptime)]
    lanes: usize,
}

pub fn fresh_argument(
    cache: &Cache,
    joined: &Handle,
    norms: Option<HeadNorms>,
    rows: usize,
    holds: Holds,
) -> FreshLaunch {
    let [keys, values] = cache.as_halves();
    FreshLaunch::new(
        slice::<f32>(joined, rows * holds.width(cache.heads)),
        slice::<u32>(&cache.turns, 2 * cache.pairs + 1),
        keys,
        values,
        norms.map(|norms| slice::<f32>(norms.query, cache.heads.dim)).into(),
        norms.map(|norms| slice::<f32>(norms.key, cache.heads.dim)).into(),
        norms.map_or(0.0, |norms| norms.epsilon),
        cache.rotary_factor,
        cache.scale,
        holds,
        cache.pairs,
        cache.gpu.target.team.min(TOKEN_UNITS),
    )
}

/// One pair of a padded head, at one position. The padding reads as zeros.
#[derive(CubeType)]
pub struct Pair {
    pub first: usize,
    pub second: usize,
    cos: f32,
    sin: f32,
}

/// Values `pair.first` and `pair.second` of the head at `values[at]`.
#[cube]
fn read(values: &[f32], at: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
    let first = values[at + pair.first.min(heads.dim - 1)];
    let second = values[at + pair.second.min(heads.dim - 1)];
    (select(pair.first < heads.dim, first, 0.0), select(pair.first < heads.dim, second, 0.0))
}

#[cube]
impl Fresh {
    pub fn pair(&self, index: usize, span: &Span, position: usize) -> Pair {
        let pairs = comptime!(self.pairs);
        let turns = index + 1 <= pairs;
        let turn = self.turns[select(turns, span.frequencies * pairs + index, 2 * pairs)] * position as u32;
        let angle = f32::cast_from(i32::reinterpret(turn))
            * comptime!((std::f64::consts::TAU / 4_294_967_296.0) as f32);
        Pair {
            first: select(turns, index, 2 * index),
            second: select(turns, index + pairs, 2 * index + 1),
            cos: select(turns, angle.cos() * self.rotary_factor, 1.0),
            sin: select(turns, angle.sin() * self.rotary_factor, 0.0),
        }
    }

    fn inverse_rms(&self, at: usize, #[comptime] heads: Heads) -> f32 {
        let lanes = comptime!(self.lanes);
        let mut squares = 0.0f32;
        #[unroll]
        for i in 0..comptime!(heads.dim.div_ceil(lanes)) {
            let column = i * lanes + UNIT_POS as usize % lanes;
            let x = self.joined[at + column.min(heads.dim - 1)];
            squares += select(column < heads.dim, x * x, 0.0);
        }
        (across_team(squares, lanes, Fold::Sum) * comptime!(1.0 / heads.dim as f32) + self.epsilon)
            .inverse_sqrt()
    }

    /// `head` counts on from the queries to the keys. A norm shuffles, so whole planes must make the call.
    fn rotated(
        &self,
        row: usize,
        head: usize,
        norm: &ComptimeOption<Box<[f32]>>,
        pair: &Pair,
        #[comptime] heads: Heads,
    ) -> (f32, f32) {
        let at = row * comptime!(self.holds.width(heads)) + head * heads.dim;
        let (first, second) = read(&self.joined, at, pair, heads);
        let (first, second) = #[comptime]
        match norm {
            ComptimeOption::Some(weights) => {
                let (first_weight, second_weight) = read(weights, 0, pair, heads);
                let inverse = self.inverse_rms(at, heads);
                (first * inverse * first_weight, second * inverse * second_weight)
            }
            ComptimeOption::None => (first, second),
        };
        (first * pair.cos - second * pair.sin, second * pair.cos + first * pair.sin)
    }

    pub fn query(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        let (first, second) = self.rotated(row, head, &self.query_norm, pair, heads);
        (first * self.scale, second * self.scale)
    }

    pub fn key(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        self.rotated(row, head + comptime!(self.holds.heads(heads).0), &self.key_norm, pair, heads)
    }

    pub fn value(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        let head = head + comptime!(self.holds.heads(heads).0 + heads.key_value);
        read(&self.joined, row * comptime!(self.holds.width(heads)) + head * heads.dim, pair, heads)
    }

    /// Stores value `dim` of a token's key and value, in the page that starts at chunk `page`.
    pub fn store(
        &mut self,
        page: usize,
        slot: usize,
        dim: usize,
        key: f32,
        value: f32,
        #[comptime] heads: Heads,
    ) {
        self.keys[(page + dim / 8 * PAGE + slot) * 8 + dim % 8] = f16::cast_from(key);
        self.values[(page + slot / 8 * comptime!(heads.padded_dim()) + dim) * 8 + slot % 8] =
            f16::cast_from(value);
    }
}

/// Tokens in a cube: as many as share a chunk of values.
const TOKENS: usize = 8;

/// Stores the keys and values, and gives the queries as padded f16. A sequence has up to `longest` rows.
pub fn launch(cache: &Cache, fresh: FreshLaunch, batch: &Batch, longest: usize) -> Handle {
    let (gpu, heads) = (&cache.gpu, cache.heads);
    let count = batch.tokens * heads.query * heads.padded_dim();
    let queries = gpu.client.empty(count * size_of::<f16>());
    let grid = cubes(longest.div_ceil(TOKENS) * heads.padded_dim() / 32, heads.key_value, batch.sequences);
    let (cube, out) = (units(TOKENS * TOKEN_UNITS), slice::<f16>(&queries, count));
    // SAFETY: `Batch` vouches for its rows and pages.
    unsafe {
        rotate::launch_unchecked(&gpu.client, grid, cube, fresh, batch.argument(), out, heads, cache.pattern)
    };
    queries
}

#[cube(launch_unchecked)]
fn rotate(
    fresh: &mut Fresh,
    table: &[u32],
    queries: &mut [f16],
    #[comptime] heads: Heads,
    #[comptime] pattern: Pattern,
) {
    let span = Span::read(table, CUBE_POS_Z);
    let (dim, group, holds) = comptime!((heads.padded_dim(), heads.group(), fresh.holds));
    let tokens = if comptime!(holds == Holds::KeysAndValues) { span.cached(pattern) } else { span.tokens };
    let (cube, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let first_token = cube / comptime!(dim / 32) * TOKENS;
    if first_token >= tokens {
        terminate!();
    }
    let is_real = first_token + unit / TOKEN_UNITS < tokens;
    let token = (first_token + unit / TOKEN_UNITS).min(tokens - 1);
    let (row, position, head) = (span.first_row + token, span.start + token, CUBE_POS_Y as usize);
    let pair = fresh.pair(cube % comptime!(dim / 32) * TOKEN_UNITS + unit % TOKEN_UNITS, &span, position);
    if comptime!(holds != Holds::Queries) {
        let (first_key, second_key) = fresh.key(row, head, &pair, heads);
        let (first_value, second_value) = fresh.value(row, head, &pair, heads);
        if is_real {
            let page = span.page_start(table, position / PAGE, head, heads, pattern);
            fresh.store(page, position % PAGE, pair.first, first_key, first_value, heads);
            fresh.store(page, position % PAGE, pair.second, second_key, second_value, heads);
        }
    }
    if comptime!(holds != Holds::KeysAndValues) {
        for member in 0..group {
            let (first, second) = fresh.query(row, head * group + member, &pair, heads);
            let at = (row * heads.query + head * group + member) * dim;
            if is_real {
                queries[at + pair.first] = f16::cast_from(first);
                queries[at + pair.second] = f16::cast_from(second);
            }
        }
    }
}

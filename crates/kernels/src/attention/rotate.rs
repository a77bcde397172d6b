//! Rotary positions, and the write to the cache. Value `i` of a head pairs with value `i + dim / 2`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use super::{Batch, Cache, Heads, PAGE, Span};
use crate::gpu::{cubes, slice, units};

/// A step's new rows, and the cache that their keys and values go to.
#[derive(CubeLaunch, CubeType)]
pub struct Fresh {
    joined: Box<[f32]>,
    turns: Box<[u32]>,
    keys: Box<[f16]>,
    values: Box<[f16]>,
    scale: f32,
}

pub fn fresh_argument(cache: &Cache, joined: &Handle, batch: &Batch) -> FreshLaunch {
    let joined = slice::<f32>(joined, batch.tokens * cache.heads.joined_width());
    let [keys, values] = cache.as_halves();
    FreshLaunch::new(joined, slice::<u32>(&cache.turns, cache.heads.dim / 2), keys, values, cache.scale)
}

/// One pair of a padded head, at one position. Pairs past the real ones are the padding, and read as zeros.
#[derive(CubeType)]
pub struct Pair {
    pub first: usize,
    pub second: usize,
    is_real: bool,
    cos: f32,
    sin: f32,
}

#[cube]
impl Fresh {
    pub fn pair(&self, index: usize, position: usize, #[comptime] heads: Heads) -> Pair {
        let half = comptime!(heads.dim / 2);
        let is_real = index < half;
        let turn = i32::reinterpret(self.turns[index.min(half - 1)] * position as u32);
        let angle = f32::cast_from(turn) * comptime!((std::f64::consts::TAU / 4_294_967_296.0) as f32);
        Pair {
            first: select(is_real, index, 2 * index),
            second: select(is_real, index + half, 2 * index + 1),
            is_real,
            cos: angle.cos(),
            sin: angle.sin(),
        }
    }

    /// `head` counts on from the queries through the keys to the values.
    fn read(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        let at =
            row * comptime!(heads.joined_width()) + head * heads.dim + select(pair.is_real, pair.first, 0);
        let (first, second) = (self.joined[at], self.joined[at + comptime!(heads.dim / 2)]);
        (select(pair.is_real, first, 0.0), select(pair.is_real, second, 0.0))
    }

    fn rotated(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        let (first, second) = self.read(row, head, pair, heads);
        (first * pair.cos - second * pair.sin, second * pair.cos + first * pair.sin)
    }

    pub fn query(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        let (first, second) = self.rotated(row, head, pair, heads);
        (first * self.scale, second * self.scale)
    }

    pub fn key(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        self.rotated(row, head + heads.query, pair, heads)
    }

    pub fn value(&self, row: usize, head: usize, pair: &Pair, #[comptime] heads: Heads) -> (f32, f32) {
        self.read(row, head + comptime!(heads.query + heads.key_value), pair, heads)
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

/// Stores the keys and values, and gives the queries as padded f16.
pub fn launch(cache: &Cache, joined: &Handle, batch: &Batch) -> Handle {
    let (gpu, heads) = (&cache.gpu, cache.heads);
    let count = batch.tokens * heads.query * heads.padded_dim();
    let queries = gpu.client.empty(count * size_of::<f16>());
    let grid =
        cubes(batch.longest.div_ceil(TOKENS) * heads.padded_dim() / 32, heads.key_value, batch.sequences);
    let (fresh, out) = (fresh_argument(cache, joined, batch), slice::<f16>(&queries, count));
    // SAFETY: `Batch` vouches for its rows and pages.
    unsafe {
        rotate::launch_unchecked(&gpu.client, grid, units(TOKENS * 16), fresh, batch.argument(), out, heads)
    };
    queries
}

#[cube(launch_unchecked)]
fn rotate(fresh: &mut Fresh, table: &[u32], queries: &mut [f16], #[comptime] heads: Heads) {
    let span = Span::read(table, CUBE_POS_Z);
    let (dim, group) = comptime!((heads.padded_dim(), heads.group()));
    let (cube, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let token = cube / comptime!(dim / 32) * TOKENS + unit / 16;
    if token < span.tokens {
        let (row, position, head) = (span.first_row + token, span.start + token, CUBE_POS_Y as usize);
        let pair = fresh.pair(cube % comptime!(dim / 32) * 16 + unit % 16, position, heads);
        let (first_key, second_key) = fresh.key(row, head, &pair, heads);
        let (first_value, second_value) = fresh.value(row, head, &pair, heads);
        for member in 0..group {
            let (first, second) = fresh.query(row, head * group + member, &pair, heads);
            let at = (row * heads.query + head * group + member) * dim;
            queries[at + pair.first] = f16::cast_from(first);
            queries[at + pair.second] = f16::cast_from(second);
        }
        let page = span.page_start(table, position / PAGE, head, heads);
        fresh.store(page, position % PAGE, pair.first, first_key, first_value, heads);
        fresh.store(page, position % PAGE, pair.second, second_key, second_value, heads);
    }
}

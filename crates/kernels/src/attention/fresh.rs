//! A step's new rows: the norms and rotary positions of queries and keys, and their rounding for the cache. Where `n` pairs turn,
//! value `i` of a head pairs with value `i + n`.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::pages::{Rounded, Side, Writer};
use super::{Cache, HeadNorms, Heads, Span};
use crate::gpu::slice;
use crate::target::Target;
use crate::team::{Fold, across_team};
use crate::vendor::compute_now;

/// Neighbouring units that work on one token.
pub const TOKEN_UNITS: usize = 16;

/// What a new row holds. Cross-attention gets its keys and values once, and then only queries.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Holds {
    All,
    Queries,
    KeysAndValues,
    /// As `All`, where no other kernel serves the spans of one token.
    AllOfEverySpan,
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
    pub keys: Writer,
    pub values: Writer,
    query_norm: ComptimeOption<Box<[f32]>>,
    key_norm: ComptimeOption<Box<[f32]>>,
    epsilon: f32,
    rotary_factor: f32,
    scale: f32,
    #[cube(comptime)]
    pub holds: Holds,
    #[cube(comptime)]
    pairs: usize,
    #[cube(comptime)]
    has_axes: bool,
    /// Lanes that sum a head's squares.
    #[cube(comptime)]
    lanes: usize,
    /// The bits of its epsilon.
    #[cube(comptime)]
    value_norm: Option<u32>,
}

pub fn fresh_argument(
    cache: &Cache,
    joined: &Handle,
    norms: Option<HeadNorms>,
    rows: usize,
    holds: Holds,
) -> FreshLaunch {
    FreshLaunch::new(
        slice::<f32>(joined, rows * holds.width(cache.heads)),
        slice::<u32>(&cache.turns, (2 + usize::from(cache.has_axes)) * cache.pairs + 1),
        cache.keys.writer(),
        cache.values.writer(),
        norms.map(|norms| slice::<f32>(norms.query, cache.heads.dim)).into(),
        norms.map(|norms| slice::<f32>(norms.key, cache.heads.dim)).into(),
        norms.map_or(0.0, |norms| norms.epsilon),
        cache.rotary_factor,
        cache.scale,
        holds,
        cache.pairs,
        cache.has_axes,
        cache.gpu.target.team.min(TOKEN_UNITS),
        cache.value_norm.map(f32::to_bits),
    )
}

/// One pair of a padded head, at one position. The padding reads as zeros.
#[derive(CubeType)]
pub struct Pair {
    first: usize,
    second: usize,
    /// Where the two go, side by side.
    pub place: usize,
    cos: f32,
    sin: f32,
}

#[cube]
impl Pair {
    pub fn compute_now(&self, #[comptime] target: Target) {
        compute_now(self.cos, target);
        compute_now(self.sin, target);
    }
}

/// Two values of the head at `values[at]`.
#[cube]
fn read(values: &[f32], at: usize, first: usize, second: usize, #[comptime] heads: Heads) -> (f32, f32) {
    let is_real = first < heads.dim;
    let (first, second) = (values[at + first.min(heads.dim - 1)], values[at + second.min(heads.dim - 1)]);
    (select(is_real, first, 0.0), select(is_real, second, 0.0))
}

/// Whether f16 holds it, also once it is quantised. By its bits, since compilers may assume that there is no NaN.
#[cube]
pub fn fits(value: f32) -> bool {
    (u32::reinterpret(value) & 0x7fff_ffffu32) <= comptime!(65_000f32.to_bits())
}

/// `value` or NaN. An infinity would not do: its score could be negative, and so vanish.
#[cube]
pub fn spoilt_unless(is_sound: bool, value: f32) -> f32 {
    f32::reinterpret(select(is_sound, u32::reinterpret(value), 0x7fc0_0000u32))
}

#[cube]
impl Fresh {
    pub fn pair(&self, index: usize, table: &[u32], span: &Span, position: usize) -> Pair {
        let pairs = comptime!(self.pairs);
        let turns = index + 1 <= pairs;
        let steps = if comptime!(self.has_axes) {
            span.place(table, position, self.turns[2 * pairs + select(turns, index + 1, 0)] as usize)
        } else {
            position as u32
        };
        let turn = self.turns[select(turns, span.frequencies * pairs + index, 2 * pairs)] * steps;
        let angle = f32::cast_from(i32::reinterpret(turn))
            * comptime!((std::f64::consts::TAU / 4_294_967_296.0) as f32);
        Pair {
            first: select(turns, index, 2 * index),
            second: select(turns, index + pairs, 2 * index + 1),
            place: 2 * index,
            cos: select(turns, angle.cos() * self.rotary_factor, 1.0),
            sin: select(turns, angle.sin() * self.rotary_factor, 0.0),
        }
    }

    fn inverse_rms(&self, at: usize, epsilon: f32, #[comptime] heads: Heads) -> f32 {
        let lanes = comptime!(self.lanes);
        let mut squares = 0.0f32;
        #[unroll]
        for i in 0..comptime!(heads.dim.div_ceil(lanes)) {
            let column = i * lanes + UNIT_POS as usize % lanes;
            let x = self.joined[at + column.min(heads.dim - 1)];
            squares += select(column < heads.dim, x * x, 0.0);
        }
        (across_team(squares, lanes, Fold::Sum) * comptime!(1.0 / heads.dim as f32) + epsilon).inverse_sqrt()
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
        let (first, second) = read(&self.joined, at, pair.first, pair.second, heads);
        let (first, second) = #[comptime]
        match norm {
            ComptimeOption::Some(weights) => {
                let (first_weight, second_weight) = read(weights, 0, pair.first, pair.second, heads);
                let inverse = self.inverse_rms(at, self.epsilon, heads);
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

    /// A pair of the key and two neighbours of the value, rounded. The whole cube, of so many `units`, must make the call.
    pub fn entry(
        &self,
        row: usize,
        head: usize,
        pair: &Pair,
        #[comptime] heads: Heads,
        #[comptime] units: usize,
    ) -> (Rounded, Rounded) {
        let head = head + comptime!(self.holds.heads(heads).0);
        let (first_key, second_key) = self.rotated(row, head, &self.key_norm, pair, heads);
        let at = row * comptime!(self.holds.width(heads)) + (head + heads.key_value) * heads.dim;
        let (first, second) = read(&self.joined, at, pair.place, pair.place + 1, heads);
        let mut first_value = first;
        let mut second_value = second;
        if comptime!(self.value_norm.is_some()) {
            let inverse =
                self.inverse_rms(at, f32::new(comptime!(f32::from_bits(self.value_norm.unwrap()))), heads);
            first_value *= inverse;
            second_value *= inverse;
        }
        // A value that f16 cannot hold would spoil whoever has the page next. A key spoils only those who see it.
        let is_sound = fits(first_key) && fits(second_key) && fits(first_value) && fits(second_value);
        (
            self.keys.round(spoilt_unless(is_sound, first_key), second_key, units),
            self.values.round(select(is_sound, first_value, 0.0), select(is_sound, second_value, 0.0), units),
        )
    }

    /// Stores an entry in the page that starts at chunk `page`.
    pub fn store(
        &mut self,
        page: usize,
        slot: usize,
        pair: &Pair,
        key: &Rounded,
        value: &Rounded,
        #[comptime] heads: Heads,
    ) {
        self.keys.store(page, slot, pair.place, key, Side::Keys, heads);
        self.values.store(page, slot, pair.place, value, Side::Values, heads);
    }
}

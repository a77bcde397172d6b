//! How a cube of decode attention shares out its work.

use crate::attention::{Cache, Heads, PAGE, Pattern};
use crate::target::{Isa, Target};
use crate::tile::LANES;

/// The most values of queries in one cube; a larger group takes several cubes.
const MAX_QUERY_VALUES: usize = 1024;
/// Each then still has registers for its keys and values.
const MAX_UNITS: usize = 576;
/// So many fill a card with one team for each strip. They are mostly beams, too short to give a second any keys.
const MANY_SPANS: usize = 128;
/// The most sums that teams pass through shared memory at a time.
const MAX_SHARED_SUMS: usize = 4096;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct DecodeConfig {
    pub heads: Heads,
    pub pattern: Pattern,
    pub target: Target,
    /// Query heads in a cube.
    pub queries: usize,
    /// In a step. Each has a unit for each strip.
    pub keys: usize,
    /// The dimensions in a strip of a head.
    pub width: usize,
}

impl DecodeConfig {
    pub fn new(cache: &Cache, spans: usize) -> Self {
        let (gpu, heads, target) = (&cache.gpu, cache.heads, cache.gpu.target);
        // Unpacking the longest heads leaves AMD's registers room for one query.
        let is_crowded = heads.is_quantized && heads.slices() > 1 && target.isa != Isa::Nvidia;
        let most = (MAX_QUERY_VALUES * target.team / LANES / heads.padded_dim())
            .clamp(1, if is_crowded { 1 } else { 8 });
        let queries = (1..=most).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1);
        let dim = heads.padded_dim();
        // A strip's keys and values must fit in registers where they are read ahead. Elsewhere strips only repeat the
        // softmax, unless a head is long.
        let widest = match (target.isa, queries, dim) {
            (Isa::Nvidia, ..=4, _) => 64,
            (Isa::Nvidia, ..) => 32,
            (.., ..256) => dim,
            _ => 128,
        };
        let width =
            (1..=widest / 32).map(|count| 32 * count).rfind(|&width| dim.is_multiple_of(width)).unwrap_or(32);
        let fits =
            |&keys: &usize| spans < MANY_SPANS && keys * dim / width <= MAX_UNITS.min(gpu.most_units());
        let keys = [4 * PAGE, 2 * PAGE].into_iter().find(fits).unwrap_or(PAGE);
        Self { heads, pattern: cache.pattern, target, queries, keys, width }
    }

    pub fn dim(self) -> usize {
        self.heads.padded_dim()
    }

    pub fn strips(self) -> usize {
        self.dim() / self.width
    }

    pub fn units(self) -> usize {
        self.keys * self.strips()
    }

    /// Of one strip.
    pub fn teams(self) -> usize {
        self.keys / self.target.team
    }

    /// Dimensions of the values that each lane sums.
    pub fn lane_dims(self) -> usize {
        self.width / self.target.team
    }

    /// In how many turns the strips pass their sums on.
    pub fn turns(self) -> usize {
        let fits = |turns: usize| self.queries * self.teams() * self.dim() <= turns * MAX_SHARED_SUMS;
        (1..self.strips())
            .find(|&turns| self.strips().is_multiple_of(turns) && fits(turns))
            .unwrap_or(self.strips())
    }

    /// Whether a step's keys and values wait in registers. AMD's compiler would fetch all of an unrolled loop's other
    /// operands at once too, and spill. It unrolls any loop whose count it knows, so there the counts are multiplied
    /// by an argument, `one`.
    pub fn reads_ahead(self) -> bool {
        self.target.isa == Isa::Nvidia
    }

    /// Chunks of a key that are scored at a time. That many of each query take registers.
    pub fn run(self) -> usize {
        if self.queries > 3 { 2 } else { 4 }
    }
}

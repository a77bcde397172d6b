//! Which kernels serve each kind of card, and their tile sizes.

use crate::fragment::Fragments;
use crate::target::Isa;

/// The cubes of the product for a token or two, which stay on the card from its first row to its last.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct ResidentTile {
    /// The most that it serves.
    pub tokens: usize,
    pub columns: usize,
    /// Between them they should take all of a multiprocessor's registers. Or else a kernel that starts early puts
    /// two shares of its cubes on some, and none on others.
    pub units: usize,
    pub cubes_per_core: usize,
    /// A lane's registers for weights in flight.
    pub words: usize,
}

/// The cubes of the product for a few tokens, whose planes split each row.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct StripTile {
    /// The most that it serves.
    pub tokens: usize,
    pub lane_rows: usize,
    pub planes: usize,
    /// For one strip of tokens.
    pub planes_per_core: usize,
    /// A lane's registers for weights and activations in flight.
    pub words: usize,
}

/// The share of a product that one cube computes on Hopper.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct WarpgroupTile {
    pub tokens: usize,
    /// Of 64 rows each.
    pub groups: usize,
    /// Rounds of tokens in shared memory.
    pub stages: usize,
    /// A lane's registers for weights in flight.
    pub words: usize,
}

/// The share of a product that one cube computes.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct MatmulTile {
    /// Weight rows in each lane.
    pub lane_rows: usize,
    /// Groups of 32 lanes.
    pub planes: usize,
    /// A multiple of 32.
    pub tokens: usize,
}

/// The share of prefill attention that one cube computes.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct AttentionTile {
    /// Query rows in each lane.
    pub lane_rows: usize,
    pub planes: usize,
    /// Pages of keys staged at a time.
    pub pages: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// A product takes the first that serves it.
    pub resident: &'static [ResidentTile],
    /// The most tokens for the matrix-vector product, and its weight rows for each team.
    pub vector_tokens: usize,
    pub vector_rows: usize,
    /// Chunks of weights that each of its lanes has in flight.
    pub vector_chunks: usize,
    /// Needs matrix cores.
    pub strip: Option<StripTile>,
    /// For batches that fill its tokens, and for smaller ones.
    pub wide: MatmulTile,
    pub narrow: MatmulTile,
    /// Hopper's, in place of those two. Each product takes the one that should be quickest.
    pub warpgroups: &'static [WarpgroupTile],
    /// Vulkan's matrix cores, for products and for prefill attention.
    pub fragments: Option<Fragments>,
    /// For heads of up to 128 values.
    pub attention: AttentionTile,
    /// Hopper's warpgroups in a cube of prefill attention, in place of that.
    pub attention_groups: Option<usize>,
    /// Work is split further until each multiprocessor has this many planes of it.
    pub planes_per_core: usize,
    /// Whether a graph's kernels overlap, where the card can do that.
    pub overlaps: bool,
}

const fn resident(
    tokens: usize,
    columns: usize,
    units: usize,
    cubes_per_core: usize,
    words: usize,
) -> ResidentTile {
    ResidentTile { tokens, columns, units, cubes_per_core, words }
}

const fn warpgroup(tokens: usize, groups: usize, stages: usize, words: usize) -> WarpgroupTile {
    WarpgroupTile { tokens, groups, stages, words }
}

/// Each takes over half of a multiprocessor's registers, for the same reason as a `ResidentTile`.
const WARPGROUPS: [WarpgroupTile; 7] = [
    warpgroup(32, 4, 6, 32),
    warpgroup(64, 3, 5, 36),
    warpgroup(64, 4, 5, 16),
    warpgroup(128, 2, 5, 64),
    warpgroup(128, 3, 5, 24),
    warpgroup(192, 2, 4, 32),
    warpgroup(256, 2, 3, 24),
];

impl Tuning {
    pub(crate) fn of(isa: Isa) -> Self {
        let strip = |lane_rows, planes, planes_per_core, words| {
            Some(StripTile { tokens: 16, lane_rows, planes, planes_per_core, words })
        };
        let matmul = |lane_rows, planes, tokens| MatmulTile { lane_rows, planes, tokens };
        let attention = |lane_rows, planes, pages| AttentionTile { lane_rows, planes, pages };
        let portable = Self {
            resident: const { &[resident(2, 16_384, 256, 4, 24)] },
            vector_tokens: 4,
            vector_rows: 1,
            vector_chunks: 4,
            strip: None,
            wide: matmul(2, 2, 32),
            narrow: matmul(1, 4, 32),
            warpgroups: &[],
            fragments: None,
            attention: attention(1, 2, 1),
            attention_groups: None,
            planes_per_core: 16,
            overlaps: true,
        };
        match isa {
            Isa::Nvidia => Self {
                resident: const { &[resident(2, 32_768, 512, 1, 80)] },
                vector_tokens: 2,
                strip: strip(4, 8, 16, 40),
                wide: matmul(4, 8, 128),
                narrow: matmul(2, 8, 32),
                attention: attention(4, 4, 2),
                ..portable
            },
            Isa::Rdna3 | Isa::Rdna4 => Self {
                resident: const { &[resident(2, 32_768, 512, 2, 40)] },
                strip: strip(2, 8, 8, 64),
                wide: matmul(2, 4, 64),
                attention: attention(1, 8, 1),
                ..portable
            },
            Isa::AmdDot | Isa::Portable => portable,
        }
    }

    pub(crate) fn of_hopper() -> Self {
        Self { warpgroups: &WARPGROUPS, attention_groups: Some(3), ..Self::of(Isa::Nvidia) }
    }

    /// With neither Hopper's warpgroups nor Vulkan's matrices, as on a GeForce or an older card. `None` if it has none.
    pub fn held_back(self) -> Option<Self> {
        let tuning = Self { warpgroups: &[], attention_groups: None, fragments: None, ..self };
        (tuning != self).then_some(tuning)
    }
}

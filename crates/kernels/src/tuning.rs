//! Which kernels a card runs, and their tile sizes. `shapes.rs` has the choices.

use crate::target::Isa;

/// The cubes of the product for a token or two, which stay on the card from its first row to its last.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct ResidentTile {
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

/// The same on Vulkan's matrix cores, in fragments.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct CooperativeTile {
    pub tokens: usize,
    pub plane_rows: usize,
    pub plane_tokens: usize,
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
    /// For one token, and for two. Without, the matrix-vector product follows a kernel that encodes them.
    pub(crate) resident: [Option<ResidentTile>; 2],
    /// The most tokens for the matrix-vector product.
    pub vector_tokens: usize,
    /// Needs matrix cores.
    pub(crate) strip: Option<StripTile>,
    /// For batches that fill its tokens, and for smaller ones.
    pub wide: MatmulTile,
    pub(crate) narrow: MatmulTile,
    /// Hopper's, in place of those two. Each product takes the one that should be quickest.
    pub(crate) warpgroups: &'static [WarpgroupTile],
    /// Vulkan's, in place of `wide`.
    pub(crate) cooperative: Option<CooperativeTile>,
    /// For heads of up to 128 values.
    pub(crate) attention: AttentionTile,
    /// Hopper's warpgroups in a cube of prefill attention, in place of that.
    pub(crate) attention_groups: Option<usize>,
    pub(crate) has_cooperative_attention: bool,
    /// Decode attention splits its keys until each multiprocessor has this many planes.
    pub(crate) attention_planes: usize,
}

const fn warpgroup(tokens: usize, groups: usize, stages: usize, words: usize) -> WarpgroupTile {
    WarpgroupTile { tokens, groups, stages, words }
}

/// Each takes over half of a multiprocessor's registers, for the same reason as a `ResidentTile`.
pub const WARPGROUPS: [WarpgroupTile; 7] = [
    warpgroup(32, 4, 6, 32),
    warpgroup(64, 3, 5, 36),
    warpgroup(64, 4, 5, 16),
    warpgroup(128, 2, 5, 64),
    warpgroup(128, 3, 5, 24),
    warpgroup(192, 2, 4, 32),
    warpgroup(256, 2, 3, 24),
];

impl Tuning {
    /// What any card can run, before its shapes are applied.
    pub(crate) fn least(isa: Isa) -> Self {
        let (lane_rows, planes) = if isa == Isa::Nvidia { (2, 8) } else { (1, 4) };
        let narrow = MatmulTile { lane_rows, planes, tokens: 32 };
        Self {
            resident: [None; 2],
            vector_tokens: if isa == Isa::Nvidia { 2 } else { 4 },
            strip: None,
            wide: narrow,
            narrow,
            warpgroups: &[],
            cooperative: None,
            attention: AttentionTile { lane_rows, planes: 2, pages: 1 },
            attention_groups: None,
            has_cooperative_attention: false,
            attention_planes: 16,
        }
    }
}

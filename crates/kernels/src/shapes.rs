//! The shapes that each hot kernel may take, on each class of card. The first that fits the card is its default.

use std::fmt;

use crate::gpu::Gpu;
use crate::linear::{cooperative, tiled};
use crate::target::Isa;
use crate::tuning::{
    AttentionTile, CooperativeTile, MatmulTile, ResidentTile, StripTile, Tuning, WARPGROUPS,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HotKernel {
    Decode,
    SmallBatch,
    Prefill,
    PrefillAttention,
    DecodeAttention,
}

impl HotKernel {
    pub const ALL: [Self; 5] =
        [Self::Decode, Self::SmallBatch, Self::Prefill, Self::PrefillAttention, Self::DecodeAttention];
}

impl fmt::Display for HotKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Decode => "decode product",
            Self::SmallBatch => "small-batch product",
            Self::Prefill => "prefill product",
            Self::PrefillAttention => "prefill attention",
            Self::DecodeAttention => "decode attention",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Resident(ResidentTile),
    Vector,
    Strips(StripTile),
    Warpgroups,
    Cooperative(CooperativeTile),
    Tiles(MatmulTile),
    AttentionGroups(usize),
    CooperativeAttention,
    AttentionTiles(AttentionTile),
    KeySplits(usize),
}

fn shapes(isa: Isa) -> Vec<Shape> {
    use Shape::*;
    let resident = |units, cubes_per_core, words| Resident(ResidentTile { units, cubes_per_core, words });
    let strips = |lane_rows, planes, planes_per_core, words| {
        Strips(StripTile { lane_rows, planes, planes_per_core, words })
    };
    let tiles = |lane_rows, planes, tokens| Tiles(MatmulTile { lane_rows, planes, tokens });
    let cooperative =
        |tokens, plane_rows, plane_tokens| Cooperative(CooperativeTile { tokens, plane_rows, plane_tokens });
    let attention = |lane_rows, planes, pages| AttentionTiles(AttentionTile { lane_rows, planes, pages });
    let own = match isa {
        Isa::Nvidia => [
            vec![resident(512, 1, 64), resident(512, 1, 80), resident(512, 2, 40), resident(1024, 1, 32)],
            vec![strips(4, 8, 16, 40), strips(4, 4, 16, 40), strips(2, 8, 16, 64)],
            vec![Warpgroups, tiles(4, 8, 128), tiles(4, 4, 128), tiles(4, 8, 64)],
            vec![AttentionGroups(3), attention(4, 4, 2), attention(4, 4, 1), attention(2, 8, 2)],
        ],
        Isa::Rdna3 | Isa::Rdna4 => [
            vec![resident(512, 2, 40), resident(256, 4, 24), Vector],
            vec![strips(2, 8, 8, 64), strips(2, 4, 16, 64)],
            vec![tiles(2, 8, 64), tiles(2, 4, 64)],
            vec![attention(1, 8, 1), attention(1, 4, 1)],
        ],
        Isa::AmdDot | Isa::Portable => [
            vec![resident(256, 4, 24), resident(512, 2, 40), resident(512, 1, 64), Vector],
            vec![],
            vec![cooperative(8, 4, 2), cooperative(8, 4, 4), cooperative(4, 2, 2), tiles(2, 2, 32)],
            vec![CooperativeAttention, attention(1, 2, 1)],
        ],
    };
    // AMD's loop has few loads in flight, so it needs more planes.
    let splits = if matches!(isa, Isa::Rdna3 | Isa::Rdna4) { [32, 16, 64] } else { [16, 8, 32] };
    own.concat().into_iter().chain(splits.map(KeySplits)).collect()
}

impl Shape {
    pub fn kernel(self) -> HotKernel {
        match self {
            Self::Resident(_) | Self::Vector => HotKernel::Decode,
            Self::Strips(_) => HotKernel::SmallBatch,
            Self::Warpgroups | Self::Cooperative(_) | Self::Tiles(_) => HotKernel::Prefill,
            Self::AttentionGroups(_) | Self::CooperativeAttention | Self::AttentionTiles(_) => {
                HotKernel::PrefillAttention
            }
            Self::KeySplits(_) => HotKernel::DecodeAttention,
        }
    }

    fn fits(self, gpu: &Gpu) -> bool {
        match self {
            Self::Resident(tile) => tile.units <= gpu.most_units(),
            Self::Warpgroups | Self::AttentionGroups(_) => gpu.has_warpgroups,
            Self::Cooperative(tile) => cooperative::fits(gpu, tile),
            Self::Tiles(tile) => tiled::shared_bytes(gpu, tile) <= gpu.shared_memory,
            Self::CooperativeAttention => gpu.fragments.is_some(),
            Self::AttentionTiles(tile) => crate::attention::shared_bytes(gpu, tile) <= gpu.shared_memory,
            Self::Vector | Self::Strips(_) | Self::KeySplits(_) => true,
        }
    }

    /// One that serves only some calls leaves the tile for the others as it was.
    fn applied(self, to: Tuning) -> Tuning {
        match self {
            Self::Resident(tile) => Tuning { resident: [Some(tile), to.resident[1]], ..to },
            Self::Vector => Tuning { resident: [None, to.resident[1]], ..to },
            Self::Strips(tile) => Tuning { strip: Some(tile), ..to },
            Self::Warpgroups => Tuning { warpgroups: &WARPGROUPS, ..to },
            Self::Cooperative(tile) => Tuning { cooperative: Some(tile), ..to },
            Self::Tiles(wide) => Tuning { wide, warpgroups: &[], cooperative: None, ..to },
            Self::AttentionGroups(groups) => Tuning { attention_groups: Some(groups), ..to },
            Self::CooperativeAttention => Tuning { has_cooperative_attention: true, ..to },
            Self::AttentionTiles(attention) => {
                Tuning { attention, attention_groups: None, has_cooperative_attention: false, ..to }
            }
            Self::KeySplits(attention_planes) => Tuning { attention_planes, ..to },
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self::Resident(ResidentTile { units, cubes_per_core, words }) => {
                format!("resident, units {cubes_per_core} × {units}, words {words}")
            }
            Self::Vector => "a cube for every few rows".into(),
            Self::Strips(StripTile { lane_rows, planes, planes_per_core, words }) => {
                format!("planes {planes} of {planes_per_core}, rows {lane_rows}, words {words}")
            }
            Self::Warpgroups => "warpgroups".into(),
            Self::Cooperative(CooperativeTile { tokens, plane_rows, plane_tokens }) => {
                format!("8 × {tokens} cooperative matrices, {plane_rows} × {plane_tokens} a plane")
            }
            Self::Tiles(MatmulTile { lane_rows, planes, tokens }) => {
                format!("planes {planes}, rows {lane_rows}, tokens {tokens}")
            }
            Self::AttentionGroups(groups) => format!("{groups} warpgroups"),
            Self::CooperativeAttention => "cooperative matrices".into(),
            Self::AttentionTiles(AttentionTile { lane_rows, planes, pages }) => {
                format!("planes {planes}, rows {lane_rows}, keys {}", pages * crate::PAGE)
            }
            Self::KeySplits(planes) => format!("{planes} planes a multiprocessor"),
        })
    }
}

impl Gpu {
    /// The shapes that fit this card. The first is its default.
    pub fn candidates(&self, kernel: HotKernel) -> Vec<Shape> {
        let serves = |shape: &Shape| shape.kernel() == kernel && shape.fits(self);
        shapes(self.target.isa).into_iter().filter(serves).collect()
    }

    /// The candidate that it runs.
    pub fn shape(&self, kernel: HotKernel) -> Option<Shape> {
        self.candidates(kernel).into_iter().find(|shape| shape.applied(self.tuning) == self.tuning)
    }

    /// `shape` must be one of its candidates.
    pub fn with_shape(self, shape: Shape) -> Self {
        assert!(self.candidates(shape.kernel()).contains(&shape), "this card has no such shape");
        Self { tuning: shape.applied(self.tuning), ..self }
    }

    pub(crate) fn with_default_shapes(self) -> Self {
        let fitting = shapes(self.target.isa).into_iter().filter(|shape| shape.fits(&self));
        let tuning = fitting.rfold(Tuning::least(self.target.isa), |tuning, shape| shape.applied(tuning));
        Self { tuning: Tuning { resident: [tuning.resident[0]; 2], ..tuning }, ..self }
    }

    /// What is slower than on other cards of its class, and why.
    pub fn slow_paths(&self) -> Vec<String> {
        let mut paths = Vec::new();
        if matches!(self.target.isa, Isa::AmdDot | Isa::Portable) && self.fragments.is_none() {
            let cause = if self.client.name().contains("spirv") {
                "the driver has no VK_KHR_cooperative_matrix for square matrices of f16"
            } else {
                "that takes RDNA3, Ampere or a later card"
            };
            paths.push(format!("prefill and batches use no matrix cores: {cause}"));
        }
        let is_barred = |shape: &Shape| match shape {
            Shape::Cooperative(_) => self.fragments.is_none(),
            Shape::Warpgroups | Shape::AttentionGroups(_) | Shape::CooperativeAttention => !shape.fits(self),
            _ => false,
        };
        for kernel in HotKernel::ALL {
            let best = shapes(self.target.isa).into_iter().find(|it| it.kernel() == kernel && !is_barred(it));
            paths.extend(best.filter(|best| !best.fits(self)).map(|best| {
                let (bytes, units) = (self.shared_memory, self.most_units());
                format!(
                    "the {kernel} cannot take `{best}`: a cube has only {bytes} bytes of shared memory and {units} units"
                )
            }));
        }
        paths
    }
}

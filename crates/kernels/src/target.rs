//! The part of a card's description that kernels are specialised on.

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

/// The instructions that a kernel may use beyond CubeCL's portable ones.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Isa {
    /// Ampere and later.
    Nvidia,
    Rdna3,
    Rdna4,
    /// RDNA2 and CDNA: packed dot products, and no WMMA.
    AmdDot,
    Portable,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Target {
    pub isa: Isa,
    /// Lanes that are sure to share a plane, and so can shuffle: the smallest plane, or 32.
    pub team: usize,
    /// Whether a kernel can start before the one ahead of it has ended: NVIDIA's cards since Hopper.
    pub overlaps: bool,
}

impl Target {
    pub fn of(client: &Client) -> Self {
        let team = client.properties().hardware.plane_size_min.clamp(1, 32) as usize;
        Self { isa: isa_of(client), team, overlaps: capability(client) >= Some(HOPPER) }
    }
}

pub const HOPPER: u32 = 90;

/// Of an NVIDIA card under CUDA.
pub fn capability(client: &Client) -> Option<u32> {
    client.properties().identity.fingerprint.strip_prefix("ptx_sm")?.parse().ok()
}

fn isa_of(client: &Client) -> Isa {
    let properties = client.properties();
    let (half, single) = (ElemType::Float(FloatKind::F16), ElemType::Float(FloatKind::F32));
    let multiplies = |n| {
        let mut shapes = properties.features.matmul.mma.iter();
        shapes.any(|mma| (mma.a_type, mma.cd_type, mma.m, mma.n, mma.k) == (half, single, 16, n, 16))
    };
    match properties.identity.fingerprint.strip_prefix("hip-kernel_") {
        Some(arch) if arch.starts_with("gfx11") && multiplies(16) => Isa::Rdna3,
        Some(arch) if arch.starts_with("gfx12") && multiplies(16) => Isa::Rdna4,
        Some(arch) if ["gfx103", "gfx908", "gfx90a", "gfx94"].iter().any(|with| arch.starts_with(with)) => {
            Isa::AmdDot
        }
        None if properties.identity.fingerprint.starts_with("ptx") && multiplies(8) => Isa::Nvidia,
        _ => Isa::Portable,
    }
}

//! What a card offers, and the tile sizes that suit it.

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_environment::stream::StreamId;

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

/// The part of a card's description that kernels are specialised on.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Target {
    pub isa: Isa,
    /// Lanes that are sure to share a plane, and so can shuffle: the smallest plane, or 32.
    pub team: usize,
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
    /// Weight rows for each team of the matrix-vector product.
    pub vector_rows: usize,
    /// Chunks of weights that each of its lanes has in flight.
    pub vector_chunks: usize,
    /// For batches that fill its tokens, and for smaller ones.
    pub wide: MatmulTile,
    pub narrow: MatmulTile,
    /// For heads of up to 128 values.
    pub attention: AttentionTile,
    /// Work is split further until each multiprocessor has this many planes of it.
    pub planes_per_core: usize,
}

impl Tuning {
    fn of(isa: Isa) -> Self {
        let matmul = |lane_rows, planes, tokens| MatmulTile { lane_rows, planes, tokens };
        let attention = |lane_rows, planes, pages| AttentionTile { lane_rows, planes, pages };
        let (wide, narrow, attention) = match isa {
            Isa::Nvidia => (matmul(4, 8, 128), matmul(2, 8, 32), attention(4, 4, 2)),
            Isa::Rdna3 | Isa::Rdna4 => (matmul(2, 4, 64), matmul(1, 4, 32), attention(1, 8, 1)),
            Isa::AmdDot | Isa::Portable => (matmul(2, 2, 32), matmul(1, 4, 32), attention(1, 2, 1)),
        };
        Self { vector_rows: 1, vector_chunks: 4, wide, narrow, attention, planes_per_core: 16 }
    }
}

/// A card, ready for this crate's kernels.
#[derive(Clone)]
pub struct Gpu {
    pub client: Client,
    pub tuning: Tuning,
    pub(crate) target: Target,
    /// Multiprocessors.
    pub(crate) cores: usize,
}

impl Gpu {
    pub fn new(client: Client) -> Self {
        let hardware = &client.properties().hardware;
        let isa = isa_of(&client);
        let target = Target { isa, team: hardware.plane_size_min.clamp(1, 32) as usize };
        // Vulkan does not say: assume a card of the middle class.
        let cores = hardware.num_streaming_multiprocessors.unwrap_or(64) as usize;
        Self { client, tuning: Tuning::of(isa), target, cores }
    }

    /// The same card, with a queue of its own.
    pub fn second_stream(&self) -> Self {
        let mut gpu = self.clone();
        // SAFETY: those who share buffers between the two streams order their work with `wait_for`.
        unsafe { gpu.client.set_stream(StreamId::allocate()) };
        gpu
    }

    /// Holds this stream's later work back until `other` has done what it has been given so far.
    pub fn wait_for(&self, other: &Self) {
        // CubeCL orders two streams only where one uses a buffer that the other has newly made.
        let baton = slice::<u32>(&other.floats(1), 1);
        // SAFETY: one unit writes the one word.
        unsafe { take_baton::launch_unchecked(&self.client, cubes(1, 1, 1), units(1), baton) };
    }

    /// Whether kernels can read host memory by its address.
    pub fn reads_host_memory(&self) -> bool {
        self.target.isa != Isa::Portable
    }

    /// The instructions that the kernels get here, in words.
    pub fn instructions(&self) -> &'static str {
        match self.target.isa {
            Isa::Nvidia => "tensor cores and dp4a",
            Isa::Rdna3 => "RDNA3 WMMA and v_dot4",
            Isa::Rdna4 => "RDNA4 WMMA and v_dot4",
            Isa::AmdDot => "portable tiles and v_dot4",
            Isa::Portable => "portable tiles",
        }
    }

    /// Into how many parts to split `planes` planes of work, so as to fill the card.
    pub(crate) fn splits(&self, planes: usize) -> usize {
        (self.cores * self.tuning.planes_per_core / planes).max(1)
    }

    /// The largest buffer to ask for.
    pub(crate) fn allocation_limit(&self) -> usize {
        self.client.properties().memory.max_page_size as usize
    }

    pub(crate) fn shared_memory(&self) -> usize {
        self.client.properties().hardware.max_shared_memory_size
    }

    pub(crate) fn floats(&self, count: usize) -> Handle {
        self.client.empty(count * size_of::<f32>())
    }
}

#[cube(launch_unchecked)]
fn take_baton(baton: &mut [u32]) {
    baton[0] = 0;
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

/// `handle` as a kernel's slice of `count` scalars of type `T`.
pub(crate) fn slice<T>(handle: &Handle, count: usize) -> BufferArg {
    let (needed, held) = (count * size_of::<T>(), handle.size_in_used() as usize);
    assert!(needed <= held, "a kernel needs {needed} bytes of a buffer that has {held}");
    // SAFETY: the buffer was just seen to hold `count` values.
    unsafe { BufferArg::from_raw_parts(handle.clone(), count) }
}

pub(crate) fn cubes(x: usize, y: usize, z: usize) -> CubeCount {
    CubeCount::Static(x as u32, y as u32, z as u32)
}

pub(crate) fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}

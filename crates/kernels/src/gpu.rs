//! A card, and the arguments of its launches.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_environment::stream::StreamId;

use crate::fragment::Fragments;
use crate::overlap;
use crate::target::{HOPPER, Isa, Target, capability};
use crate::tuning::Tuning;

/// `launch_unchecked`, for one of a step's main kernels. It must call `await_previous`, since it may overlap with the
/// kernel ahead of it. In a rehearsal it is only compiled.
macro_rules! launch {
    ($gpu:expr, $kernel:ident, $($argument:expr),+ $(,)?) => {
        if $crate::ahead::is_collecting() {
            let (device, target) = ($gpu.client.properties_shared(), $gpu.client.target_properties_shared());
            $crate::ahead::collect($kernel::create_dummy_kernel(device, target, $($argument),+));
        } else {
            $gpu.overlapping(|client| $kernel::launch_unchecked(client, $($argument),+));
        }
    };
}
pub(crate) use launch;

/// The means of a smaller card, to hold a larger one to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limits {
    GeForce,
    Radeon,
}

/// A card, ready for this crate's kernels.
#[derive(Clone)]
pub struct Gpu {
    pub client: Client,
    pub tuning: Tuning,
    /// Multiprocessors.
    pub cores: usize,
    pub(crate) target: Target,
    /// Bytes in a cube.
    pub(crate) shared_memory: usize,
    pub(crate) has_warpgroups: bool,
    pub(crate) fragments: Option<Fragments>,
}

impl Gpu {
    pub fn new(client: Client) -> Self {
        let (target, hardware) = (Target::of(&client), &client.properties().hardware);
        let gpu = Self {
            tuning: Tuning::least(target.isa),
            // CubeCL does not ask Vulkan: assume a card of the middle class.
            cores: hardware.num_streaming_multiprocessors.unwrap_or(64) as usize,
            target,
            shared_memory: hardware.max_shared_memory_size,
            has_warpgroups: capability(&client) == Some(HOPPER),
            fragments: Fragments::of(&client),
            client,
        };
        gpu.with_default_shapes()
    }

    /// With no instruction of Hopper's, no more shared memory than such a card has, and that card's default shapes.
    pub fn held_to(self, limits: Limits) -> Self {
        let shared_memory =
            self.shared_memory.min(if limits == Limits::GeForce { 99 << 10 } else { 64 << 10 });
        let target = Target { overlaps: false, ..self.target };
        Self { shared_memory, target, has_warpgroups: false, ..self }.with_default_shapes()
    }

    /// Whether it uses instructions that a GeForce may lack.
    pub fn exceeds_geforce(&self) -> bool {
        self.has_warpgroups || self.target.overlaps
    }

    pub(crate) fn overlapping(&self, launch: impl FnOnce(&Client)) {
        if self.target.overlaps && self.client.is_capturing() {
            overlap::record(&self.client, launch);
        } else {
            launch(&self.client);
        }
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

    /// Into how many parts to split `planes` planes of work, so that each multiprocessor has `per_core`.
    pub(crate) fn splits(&self, planes: usize, per_core: usize) -> usize {
        (self.cores * per_core / planes).max(1)
    }

    /// The largest buffer to ask for.
    pub(crate) fn allocation_limit(&self) -> usize {
        self.client.properties().memory.max_page_size as usize
    }

    /// In a cube: a power of two.
    pub(crate) fn most_units(&self) -> usize {
        1 << self.client.properties().hardware.max_units_per_cube.min(1024).ilog2()
    }

    /// A grid of just `count` cubes, numbered along X and then Y: Vulkan's may be only 65,535 long.
    pub(crate) fn folded(&self, count: usize) -> CubeCount {
        let longest = self.client.properties().hardware.max_cube_count.0 as usize;
        let rows = (count.div_ceil(longest)..count).find(|&rows| count.is_multiple_of(rows)).unwrap_or(1);
        cubes(count / rows, rows, 1)
    }

    pub(crate) fn floats(&self, count: usize) -> Handle {
        self.client.empty(count * size_of::<f32>())
    }
}

#[cube(launch_unchecked)]
fn take_baton(baton: &mut [u32]) {
    baton[0] = 0;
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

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
        let target = Target::of(&client);
        let tuning =
            if capability(&client) == Some(HOPPER) { Tuning::of_hopper() } else { Tuning::of(target.isa) };
        let tuning = Tuning { fragments: Fragments::of(&client), ..tuning };
        // Vulkan does not say: assume a card of the middle class.
        let cores = client.properties().hardware.num_streaming_multiprocessors.unwrap_or(64) as usize;
        Self { client, tuning, target, cores }
    }

    pub(crate) fn overlapping(&self, launch: impl FnOnce(&Client)) {
        if self.target.overlaps && self.tuning.overlaps && self.client.is_capturing() {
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

    /// Into how many parts to split `planes` planes of work, so as to fill the card.
    pub(crate) fn splits(&self, planes: usize) -> usize {
        (self.cores * self.tuning.planes_per_core / planes).max(1)
    }

    /// The largest buffer to ask for.
    pub(crate) fn allocation_limit(&self) -> usize {
        self.client.properties().memory.max_page_size as usize
    }

    /// In a cube: a power of two.
    pub(crate) fn most_units(&self) -> usize {
        1 << self.client.properties().hardware.max_units_per_cube.min(1024).ilog2()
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

//! Asks every backend. A driver is asked once in a process.

use std::sync::LazyLock;

use crate::listing::{Listing, Vendor};
use crate::places::Places;
use crate::{Backend, amd, host, nvidia, vulkan};

/// A machine to choose on: this one, or a test's.
pub trait Machine {
    fn list(&self, backend: Backend) -> Listing;

    /// The makers of the GPUs that are known to be fitted, whether or not a driver serves them.
    fn vendors(&self) -> Vec<Vendor>;
}

pub struct ThisMachine;

impl Machine for ThisMachine {
    fn list(&self, backend: Backend) -> Listing {
        static CUDA: LazyLock<Listing> = LazyLock::new(|| nvidia::list(&Places::here()));
        static HIP: LazyLock<Listing> = LazyLock::new(|| amd::list(&Places::here()));
        match backend {
            Backend::Cpu => Ok(vec![host::processor()]),
            Backend::Cuda => CUDA.clone(),
            Backend::Hip => HIP.clone(),
            Backend::Vulkan => vulkan::list(),
        }
    }

    fn vendors(&self) -> Vec<Vendor> {
        // Where there is no sysfs, only Vulkan can tell of a card that lacks its maker's runtime.
        [host::gpu_vendors(&Places::here()), vulkan::vendors_seen()].concat()
    }
}

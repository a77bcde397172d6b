//! What each backend finds. A driver is asked once in a process.

use std::ffi::c_char;
use std::sync::LazyLock;

use crate::places::Places;
use crate::{Backend, Card, Problem, amd, host, nvidia, vulkan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Intel,
    Nvidia,
}

impl Vendor {
    pub fn from_pci(id: u32) -> Option<Self> {
        match id {
            0x1002 => Some(Self::Amd),
            0x8086 => Some(Self::Intel),
            0x10de => Some(Self::Nvidia),
            _ => None,
        }
    }
}

/// At least one card, or the reason for none.
pub type Listing = Result<Vec<Card>, Problem>;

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

/// The text in a buffer that a driver has filled.
pub fn text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> =
        buffer.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().into()
}

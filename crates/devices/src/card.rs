//! One device, as its driver describes it.

use std::fmt;

use serde::Serialize;

use crate::memory::{self, Host, Vram};
use crate::places::Places;
use crate::{Backend, Problem, Request, amd, host, nvidia, vulkan};

/// In the order of preference.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    /// A virtual machine's share of a GPU.
    Virtual,
    /// Shares the host's memory.
    Integrated,
    Processor,
    /// A Vulkan driver that runs on the processor, far more slowly than the CPU backend.
    Software,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Virtual => "virtual",
            Self::Integrated => "integrated",
            Self::Processor => "processor",
            Self::Software => "software",
        })
    }
}

/// A GPU as one backend sees it, or the processor. It displays as its [`Request`]: `cpu`, `hip:1`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    pub backend: Backend,
    pub index: usize,
    pub name: String,
    /// `gfx1201`, `sm_90`, `Vulkan 1.4` or `x86_64`.
    pub target: String,
    pub kind: Kind,
    /// Whether this is the HIP double of the tests, and no real card.
    pub simulated: bool,
    /// In bytes.
    pub memory: u64,
    /// The software that drives it, with its version.
    pub runtime: String,
    /// Under Vulkan, its place among the adapters of its kind, by which CubeCL opens it. Otherwise `index`.
    pub kind_index: usize,
    /// Why it cannot be used.
    pub problem: Option<Problem>,
}

impl Card {
    fn reported_free(&self) -> Option<u64> {
        match self.backend {
            Backend::Cpu => Some(self.memory),
            Backend::Cuda => nvidia::free_memory(self.index),
            Backend::Hip => amd::free_memory(self.index),
            Backend::Vulkan => vulkan::free_memory(self.index),
        }
    }

    /// The bytes that all programs hold, by the driver's count.
    pub fn used_memory(&self) -> u64 {
        self.memory.saturating_sub(self.reported_free().unwrap_or(0))
    }

    /// The bytes that a model may use now.
    pub fn free_memory(&self) -> u64 {
        let free = self.reported_free().unwrap_or_else(|| {
            log::warn!("{self} does not say how much of its memory is free: planning for all of it");
            self.memory
        });
        let address = match self.backend {
            Backend::Hip => amd::pci_address(self.index),
            Backend::Vulkan => vulkan::pci_address(self.index),
            Backend::Cpu | Backend::Cuda => None,
        };
        let vram = address.and_then(|address| Vram::of(&Places::here(), &address));
        let host = Host { total: host::total_memory(), available: host::available_memory() };
        memory::usable(self, free, vram, host)
    }

    /// The instructions that the fused kernels get here, in words.
    pub fn kernels(&self) -> &'static str {
        let special = match self.backend {
            Backend::Cpu => Some(portfire_cpu::instruction_set()),
            Backend::Cuda => nvidia::kernels(&self.target),
            Backend::Hip => amd::kernels(&self.target),
            Backend::Vulkan => None,
        };
        special.unwrap_or("portable tiles")
    }

    /// The request that names this very device.
    pub fn request(&self) -> Request {
        Request::Named { backend: self.backend, index: (self.backend != Backend::Cpu).then_some(self.index) }
    }

    /// `Radeon RX 9070 XT (gfx1201, discrete, 15.9 GiB)`.
    pub fn description(&self) -> String {
        let gibibytes = self.memory as f64 / f64::from(1 << 30);
        let simulated = if self.simulated { "simulated, " } else { "" };
        format!("{} ({}, {simulated}{}, {gibibytes:.1} GiB)", self.name, self.target, self.kind)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.request().fmt(f)
    }
}

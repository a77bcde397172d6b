//! What a card's own driver is asked about it.

use crate::memory::{self, Host, Vram};
use crate::places::Places;
use crate::{Backend, Card, amd, host, nvidia, vulkan};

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

    /// Under Vulkan, where CubeCL does not ask for them, and only if the driver says.
    pub fn multiprocessors(&self) -> Option<usize> {
        (self.backend == Backend::Vulkan).then(|| vulkan::multiprocessors(self.index))?
    }

    /// The instructions that the fused kernels get here, in words.
    pub fn kernels(&self) -> &'static str {
        let special = match self.backend {
            Backend::Cpu => Some(portfire_cpu::instruction_set()),
            Backend::Cuda => nvidia::kernels(&self.target),
            Backend::Hip => amd::kernels(&self.target),
            Backend::Vulkan => vulkan::kernels(self.index),
        };
        special.unwrap_or("portable tiles")
    }
}

//! How much of a device's memory a model may take, where its driver's own figure would mislead.

use std::fs;

use crate::places::Places;
use crate::{Backend, Card, Kind};

/// A card's own memory as Linux's amdgpu counts it, over all programs. On an APU it is the firmware's carve-out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vram {
    total: u64,
    free: u64,
}

impl Vram {
    /// `address` is the card's on the PCI bus, as in `0000:c6:00.0`.
    pub fn of(places: &Places, address: &str) -> Option<Self> {
        let folder = places.path("sys/bus/pci/devices").join(address.to_ascii_lowercase());
        let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        let total = read("mem_info_vram_total")?;
        Some(Self { total, free: total.saturating_sub(read("mem_info_vram_used")?) })
    }
}

/// The memory of the operating system, which leaves out any carve-out.
#[derive(Clone, Copy)]
pub struct Host {
    pub total: u64,
    pub available: u64,
}

/// Of the bytes that the driver `reported` as free.
pub fn usable(card: &Card, reported: u64, vram: Option<Vram>, host: Host) -> u64 {
    reported.min(match (card.kind, vram) {
        // HIP counts only what compute programs hold, and so not the desktop's share.
        (Kind::Discrete | Kind::Virtual, vram) => vram.map_or(reported, |vram| vram.free),
        (Kind::Integrated, Some(vram)) if card.backend == Backend::Vulkan => vram.free + host.available,
        // HIP takes either the carve-out or the host's memory, and its total says which.
        (Kind::Integrated, Some(vram)) if card.memory <= vram.total => vram.free,
        // What is offered beyond all that the host has can only be a carve-out.
        (Kind::Integrated, None) => reported.saturating_sub(host.total) + host.available,
        _ => host.available,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fakes::Tree;

    /// In GiB: the card's total and free memory, amdgpu's total and used, and the host's total and available.
    fn gibibytes(
        backend: Backend,
        kind: Kind,
        card: [u64; 2],
        vram: Option<[u64; 2]>,
        host: [u64; 2],
    ) -> u64 {
        let tree = Tree::new(&[], &[]);
        for (name, size) in ["total", "used"].into_iter().zip(vram.into_iter().flatten()) {
            let file = format!("sys/bus/pci/devices/0000:c6:00.0/mem_info_vram_{name}");
            tree.write(&file, &format!("{}\n", size << 30));
        }
        let (vram, host) =
            (Vram::of(&tree.places, "0000:C6:00.0"), Host { total: host[0] << 30, available: host[1] << 30 });
        let (memory, reported) = (card[0] << 30, card[1] << 30);
        usable(&Card { backend, kind, memory, ..crate::host::processor() }, reported, vram, host) >> 30
    }

    #[test]
    fn the_desktops_share_is_not_free() {
        assert_eq!(gibibytes(Backend::Hip, Kind::Discrete, [16, 16], Some([16, 3]), [8, 2]), 13);
        assert_eq!(gibibytes(Backend::Hip, Kind::Discrete, [16, 11], Some([16, 3]), [8, 2]), 11);
        assert_eq!(gibibytes(Backend::Cuda, Kind::Discrete, [16, 14], None, [8, 2]), 14);
    }

    #[test]
    fn a_carve_out_does_not_depend_on_the_hosts_free_memory() {
        assert_eq!(gibibytes(Backend::Hip, Kind::Integrated, [96, 96], Some([96, 1]), [31, 20]), 95);
        assert_eq!(gibibytes(Backend::Vulkan, Kind::Integrated, [74, 73], Some([96, 1]), [31, 20]), 73);
        assert_eq!(gibibytes(Backend::Hip, Kind::Integrated, [96, 96], None, [31, 20]), 85);
    }

    #[test]
    fn memory_that_is_shared_with_the_host_does() {
        assert_eq!(gibibytes(Backend::Hip, Kind::Integrated, [110, 110], Some([8, 1]), [120, 50]), 50);
        assert_eq!(gibibytes(Backend::Vulkan, Kind::Integrated, [80, 80], Some([8, 1]), [120, 50]), 57);
        assert_eq!(gibibytes(Backend::Vulkan, Kind::Integrated, [16, 16], None, [32, 9]), 9);
    }
}

//! One device, as its driver describes it.

use std::fmt;

use serde::Serialize;

use crate::{Backend, Problem, Request};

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
    /// The request that names this very device.
    pub fn request(&self) -> Request {
        Request::Named { backend: self.backend, index: (self.backend != Backend::Cpu).then_some(self.index) }
    }

    /// False where a simulator or a software adapter does the work, whose times mean nothing.
    pub fn has_real_speed(&self) -> bool {
        !self.simulated && self.kind != Kind::Software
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

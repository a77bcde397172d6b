//! Where a model runs, and on which kernels.

use burn::tensor::Device;

/// Which form of each operation runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// Portfire's own kernels.
    #[default]
    Fused,
    /// Burn's own operations, on weights dequantised to f32: slow and large, but simple.
    Plain,
}

#[derive(Clone)]
pub struct Placement {
    pub device: Device,
    pub(crate) runs: Runs,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "there is one for each model")]
pub(crate) enum Runs {
    Plain,
    Cpu,
    #[cfg(feature = "gpu")]
    Gpu(portfire_kernels::Gpu),
}

impl Placement {
    pub fn new(device: Device, kernels: Kernels) -> Self {
        let runs = match kernels {
            Kernels::Plain => Runs::Plain,
            #[cfg(feature = "gpu")]
            Kernels::Fused if let Some(client) = client_of(&device) => {
                Runs::Gpu(portfire_kernels::Gpu::new(client))
            }
            Kernels::Fused => Runs::Cpu,
        };
        Self { device, runs }
    }

    pub fn kernels(&self) -> Kernels {
        if matches!(self.runs, Runs::Plain) { Kernels::Plain } else { Kernels::Fused }
    }

    pub(crate) fn is_on_card(&self) -> bool {
        !matches!(self.runs, Runs::Plain | Runs::Cpu)
    }

    /// The card, if the fused kernels run on one.
    #[cfg(feature = "gpu")]
    pub fn gpu(&self) -> Option<&portfire_kernels::Gpu> {
        if let Runs::Gpu(gpu) = &self.runs { Some(gpu) } else { None }
    }

    /// With its card, if it has one, as `change` gives it back.
    #[cfg(feature = "gpu")]
    pub fn map_gpu(&self, change: impl FnOnce(portfire_kernels::Gpu) -> portfire_kernels::Gpu) -> Self {
        let runs = self.gpu().cloned().map_or(self.runs.clone(), |gpu| Runs::Gpu(change(gpu)));
        Self { device: self.device.clone(), runs }
    }

    /// Runs `allocate` so that each buffer gets memory of just its size, which goes back when it is dropped.
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub(crate) fn resident<T: Send>(&self, allocate: impl FnOnce() -> T + Send) -> T {
        match &self.runs {
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) => gpu.client.memory_dedicated_allocation((), |()| allocate()),
            _ => allocate(),
        }
    }
}

#[cfg(feature = "gpu")]
fn client_of(device: &Device) -> Option<cubecl::client::Client> {
    let probe = burn::tensor::Tensor::<1>::empty([1], device);
    Some(probe.try_into_primitive::<burn_cubecl::CubeBackend>().ok()?.client)
}

//! Opening a chosen device in Burn.

use burn::tensor::Device;
use portfire_devices::{Backend, Card};
use portfire_nn::{Kernels, Placement};

use crate::{DeviceChoice, Result};

/// The chosen device in Burn, for tensors and kernels outside a model.
pub fn open_device(choice: &DeviceChoice) -> Result<Device> {
    crate::error::guarded(|| Ok(open(choice, Kernels::Plain)?.1.device))
}

#[cfg(feature = "gpu")]
pub fn open(choice: &DeviceChoice, kernels: Kernels) -> Result<(Card, Placement)> {
    use burn::tensor::DeviceKind;
    use portfire_devices::Kind;

    let card = portfire_devices::choose(choice)?;
    if card.backend != Backend::Cpu {
        cache_kernels();
    }
    let device = match card.backend {
        Backend::Cpu => Device::flex(),
        Backend::Cuda => Device::cuda(card.index),
        Backend::Hip => Device::rocm(card.index),
        Backend::Vulkan => Device::vulkan(match card.kind {
            Kind::Discrete => DeviceKind::DiscreteGpu(card.kind_index),
            Kind::Integrated => DeviceKind::IntegratedGpu(card.kind_index),
            Kind::Virtual => DeviceKind::VirtualGpu(card.kind_index),
            Kind::Processor | Kind::Software => DeviceKind::Cpu,
        }),
    };
    Ok((card, Placement::new(device, kernels)))
}

#[cfg(not(feature = "gpu"))]
pub fn open(choice: &DeviceChoice, kernels: Kernels) -> Result<(Card, Placement)> {
    let cpu = DeviceChoice::Named { backend: Backend::Cpu, index: None };
    if ![DeviceChoice::Auto, cpu].contains(choice) {
        let message = format!(
            "this build has no GPU support, so it cannot use `{choice}`\n  build with the `gpu` feature"
        );
        return Err(crate::Error::Device(message));
    }
    Ok((portfire_devices::choose(&cpu)?, Placement::new(Device::flex(), kernels)))
}

/// Keeps compiled kernels in the user's cache folder, unless the program has set CubeCL up itself.
#[cfg(feature = "gpu")]
fn cache_kernels() {
    use cubecl::config::cache::CacheConfig;
    use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

    let mut config = CubeClRuntimeConfig::default();
    if let Some(folder) = dirs::cache_dir() {
        config.compilation.cache = true;
        config.environment.path = CacheConfig::Directory(folder.join("portfire").join("kernels"));
    }
    CubeClRuntimeConfig::try_set(config.override_from_env());
}

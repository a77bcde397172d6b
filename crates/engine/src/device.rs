//! Opening a chosen device in Burn.

use burn::tensor::{Device, Tensor};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use portfire_devices::{Backend, Card};
use portfire_nn::{Cache, Kernels, Placement};

use crate::error::{guarded, read};
use crate::{DeviceChoice, Result};

static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

pub(crate) type Turn = Option<ReentrantMutexGuard<'static, ()>>;

/// A process's models take turns on its cards, a step at a time: while one records a graph, CUDA and HIP refuse
/// most calls from any thread.
pub(crate) fn take_turn(placement: &Placement) -> Turn {
    (placement.device != Device::flex()).then(|| TURN.lock())
}

/// The chosen device in Burn, for tensors and kernels outside a model. Of a list, the first.
pub fn open_device(choice: &DeviceChoice) -> Result<Device> {
    guarded(|| Ok(open(&choose(choice)?[0], Kernels::Plain)?.device))
}

pub fn choose(choice: &DeviceChoice) -> Result<Vec<Card>> {
    let is_cpu_only = cfg!(not(feature = "gpu")) && *choice == DeviceChoice::default();
    Ok(portfire_devices::choose_all(&if is_cpu_only { "cpu".parse()? } else { choice.clone() })?)
}

pub fn open(card: &Card, kernels: Kernels) -> Result<Placement> {
    let _turn = (card.backend != Backend::Cpu).then(|| TURN.lock());
    let device = if card.backend == Backend::Cpu { Device::flex() } else { open_gpu(card)? };
    Ok(Placement::new(device, kernels))
}

/// Gives `cache` new buffers after a failed step. An error means that one of its devices is lost.
pub(crate) fn renew(cache: &Cache) -> Result<()> {
    let _turn = take_turn(&cache.device_map.stages[0].placement);
    for stage in &cache.device_map.stages {
        let probe = || guarded(|| read(Tensor::from_floats([[1.0]], &stage.placement.device)));
        // The first may only hear of the step's own failure.
        probe().or_else(|_| probe())?;
    }
    guarded(|| {
        cache.renew();
        Ok(())
    })
}

#[cfg(feature = "gpu")]
fn open_gpu(card: &Card) -> Result<Device> {
    use burn::tensor::DeviceKind;
    use portfire_devices::Kind;

    cache_kernels();
    Ok(match card.backend {
        Backend::Cuda => {
            portfire_nn::open_without_tf32(card.index);
            Device::cuda(card.index)
        }
        Backend::Hip => Device::rocm(card.index),
        _ => Device::vulkan(match card.kind {
            Kind::Discrete => DeviceKind::DiscreteGpu(card.kind_index),
            Kind::Integrated => DeviceKind::IntegratedGpu(card.kind_index),
            Kind::Virtual => DeviceKind::VirtualGpu(card.kind_index),
            Kind::Processor | Kind::Software => DeviceKind::Cpu,
        }),
    })
}

#[cfg(not(feature = "gpu"))]
fn open_gpu(card: &Card) -> Result<Device> {
    Err(crate::Error::Device(format!(
        "this build has no GPU support, so it cannot use `{card}`\n  build with the `gpu` feature"
    )))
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

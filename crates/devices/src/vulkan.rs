//! Vulkan's adapters, numbered and judged as wgpu and CubeCL do it.

use std::ffi::CStr;
use std::sync::OnceLock;

use ash::vk;

use crate::listing::{Listing, Vendor, text};
use crate::{Backend, Card, Kind, Problem};

pub const INSTALL: &str = "install the Vulkan loader and the card's Vulkan driver (on Debian, libvulkan1 and \
    mesa-vulkan-drivers); on Linux this user must be able to open /dev/dri/renderD*";
const UPDATE: &str = "update the graphics driver (Mesa, for AMD and Intel on Linux)";

static VULKAN: OnceLock<Result<Vulkan, Problem>> = OnceLock::new();

/// Kept for the life of the process, to answer for free memory.
struct Vulkan {
    instance: ash::Instance,
    devices: Vec<vk::PhysicalDevice>,
    loader: ash::Entry,
}

/// What a driver says of one device.
#[derive(Clone)]
struct Adapter {
    name: String,
    kind: Option<Kind>,
    version: u32,
    driver: String,
    memory: u64,
    /// Why wgpu leaves it out of its list, which shifts the numbers of the others.
    hidden: Option<&'static str>,
    lacks: Vec<&'static str>,
}

pub fn list() -> Listing {
    let vulkan = VULKAN.get_or_init(Vulkan::start).as_ref().map_err(Problem::clone)?;
    Ok(cards(&vulkan.devices.iter().map(|&device| vulkan.adapter(device)).collect::<Vec<_>>()))
}

/// The makers of the adapters, if they have been listed.
pub fn vendors_seen() -> Vec<Vendor> {
    let Some(Ok(vulkan)) = VULKAN.get() else { return Vec::new() };
    vulkan
        .devices
        .iter()
        .filter_map(|&device| Vendor::from_pci(vulkan.properties(device).vendor_id))
        .collect()
}

pub fn free_memory(index: usize) -> Option<u64> {
    let vulkan = VULKAN.get()?.as_ref().ok()?;
    vulkan.memory(*vulkan.devices.get(index)?).1
}

/// What `extension` adds to the properties of a device that has it.
fn extended<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(index: usize, extension: &CStr) -> Option<T> {
    let vulkan = VULKAN.get()?.as_ref().ok()?;
    let device = *vulkan.devices.get(index)?;
    let is_told =
        vulkan.properties(device).api_version >= vk::API_VERSION_1_1 && vulkan.supports(device, extension);
    is_told.then(|| {
        let mut own = T::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut own);
        // SAFETY: the device is of this instance, and knows the call and the structure.
        unsafe { vulkan.instance.get_physical_device_properties2(device, &mut all) };
        own
    })
}

pub fn pci_address(index: usize) -> Option<String> {
    let bus: vk::PhysicalDevicePCIBusInfoPropertiesEXT = extended(index, ash::ext::pci_bus_info::NAME)?;
    Some(format!("{:04x}:{:02x}:{:02x}.{:x}", bus.pci_domain, bus.pci_bus, bus.pci_device, bus.pci_function))
}

/// On AMD's cards, pairs of compute units, as HIP counts them.
pub fn multiprocessors(index: usize) -> Option<usize> {
    let nvidia = extended(index, ash::nv::shader_sm_builtins::NAME)
        .map(|it: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV| it.shader_sm_count);
    let amd = extended(index, ash::amd::shader_core_properties2::NAME)
        .map(|it: vk::PhysicalDeviceShaderCoreProperties2AMD| it.active_compute_unit_count / 2);
    nvidia.or(amd).filter(|&count| count > 0).map(|count| count as usize)
}

/// `None` unless the driver multiplies square matrices of f16, with sums in f32.
pub fn kernels(index: usize) -> Option<&'static str> {
    use ash::khr::cooperative_matrix::{Instance, NAME};
    let vulkan = VULKAN.get()?.as_ref().ok()?;
    let device = *vulkan.devices.get(index).filter(|&&device| vulkan.supports(device, NAME))?;
    let extension = Instance::new(&vulkan.loader, &vulkan.instance);
    // SAFETY: the device is of this instance, and has the extension.
    let shapes = unsafe { extension.get_physical_device_cooperative_matrix_properties(device) }.ok()?;
    let serves = |it: &vk::CooperativeMatrixPropertiesKHR| {
        let (half, single) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
        [it.a_type, it.b_type, it.c_type] == [half, half, single]
            && [[16; 3], [8; 3]].contains(&[it.m_size, it.n_size, it.k_size])
    };
    shapes.iter().any(serves).then_some("cooperative matrices")
}

fn cards(adapters: &[Adapter]) -> Vec<Card> {
    let card = |(index, adapter): (usize, &Adapter)| {
        let earlier = adapters[..index].iter();
        let kind_index = earlier.filter(|other| other.kind == adapter.kind && other.hidden.is_none()).count();
        Card {
            backend: Backend::Vulkan,
            index,
            name: adapter.name.clone(),
            target: format!(
                "Vulkan {}.{}",
                vk::api_version_major(adapter.version),
                vk::api_version_minor(adapter.version)
            ),
            kind: adapter.kind.unwrap_or(Kind::Virtual),
            simulated: false,
            memory: adapter.memory,
            runtime: adapter.driver.clone(),
            kind_index,
            problem: problem(adapter, kind_index),
        }
    };
    adapters.iter().enumerate().map(card).collect()
}

fn problem(adapter: &Adapter, kind_index: usize) -> Option<Problem> {
    match (adapter.hidden, adapter.kind) {
        (Some(reason), _) => Some(Problem::new(reason, UPDATE)),
        (_, None) => Some(Problem::new("its driver does not say what kind of device it is", UPDATE)),
        (_, Some(Kind::Software)) if kind_index > 0 => Some(Problem::new(
            "only the first software adapter can be opened",
            "name this one's driver alone in VK_DRIVER_FILES",
        )),
        _ if adapter.lacks.is_empty() => None,
        _ => Some(Problem::new(format!("it lacks {}", adapter.lacks.join(", ")), UPDATE)),
    }
}

impl Vulkan {
    fn start() -> Result<Self, Problem> {
        let problem = |what: String| Problem::new(what, INSTALL);
        // SAFETY: this loads the system's Vulkan loader, which is kept beside the instance.
        let loader =
            unsafe { ash::Entry::load() }.map_err(|_| problem("the Vulkan loader was not found".into()))?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        // SAFETY: the description outlives the call.
        let instance = unsafe {
            loader.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)
        }
        .map_err(|error| problem(format!("no Vulkan driver starts ({error:?})")))?;
        // SAFETY: the instance is live.
        match unsafe { instance.enumerate_physical_devices() } {
            Ok(devices) if !devices.is_empty() => Ok(Self { instance, devices, loader }),
            _ => {
                // SAFETY: nothing was made from the instance.
                unsafe { instance.destroy_instance(None) };
                Err(problem("Vulkan finds no device".into()))
            }
        }
    }

    fn properties(&self, device: vk::PhysicalDevice) -> vk::PhysicalDeviceProperties {
        // SAFETY: the device is of this instance.
        unsafe { self.instance.get_physical_device_properties(device) }
    }

    fn supports(&self, device: vk::PhysicalDevice, extension: &CStr) -> bool {
        // SAFETY: the device is of this instance.
        let extensions = unsafe { self.instance.enumerate_device_extension_properties(device) };
        extensions
            .unwrap_or_default()
            .iter()
            .any(|offered| offered.extension_name_as_c_str() == Ok(extension))
    }

    fn adapter(&self, device: vk::PhysicalDevice) -> Adapter {
        let properties = self.properties(device);
        let version = properties.api_version;
        let driver = self.driver(device, version);
        // SAFETY: the device is of this instance.
        let queues = unsafe { self.instance.get_physical_device_queue_family_properties(device) };
        let hidden = if driver.is_some_and(|driver| {
            driver.conformance_version.major == 0 && driver.driver_id != vk::DriverId::MOLTENVK
        }) {
            Some("its driver does not claim to conform to Vulkan")
        } else if !queues.first().is_some_and(|queue| queue.queue_flags.contains(vk::QueueFlags::GRAPHICS)) {
            Some("its first queue cannot draw, which wgpu asks even for computing")
        } else if version < vk::API_VERSION_1_1
            && !(self.supports(device, ash::khr::storage_buffer_storage_class::NAME)
                && self.supports(device, ash::khr::maintenance1::NAME))
        {
            Some("it lacks Vulkan 1.3")
        } else {
            None
        };
        Adapter {
            name: text(&properties.device_name),
            kind: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => Some(Kind::Discrete),
                vk::PhysicalDeviceType::INTEGRATED_GPU => Some(Kind::Integrated),
                vk::PhysicalDeviceType::VIRTUAL_GPU => Some(Kind::Virtual),
                vk::PhysicalDeviceType::CPU => Some(Kind::Software),
                _ => None,
            },
            version,
            driver: match driver {
                Some(driver) => format!("{} {}", text(&driver.driver_name), text(&driver.driver_info)),
                None => format!("driver {:#x}", properties.driver_version),
            },
            memory: self.memory(device).0,
            hidden,
            lacks: if version < vk::API_VERSION_1_3 { vec!["Vulkan 1.3"] } else { self.lacks(device) },
        }
    }

    fn driver(
        &self,
        device: vk::PhysicalDevice,
        version: u32,
    ) -> Option<vk::PhysicalDeviceDriverProperties<'static>> {
        let described =
            version >= vk::API_VERSION_1_2 || self.supports(device, ash::khr::driver_properties::NAME);
        (described && version >= vk::API_VERSION_1_1).then(|| {
            let mut driver = vk::PhysicalDeviceDriverProperties::default();
            let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
            // SAFETY: the device is of this instance, and knows the call and the structure.
            unsafe { self.instance.get_physical_device_properties2(device, &mut all) };
            driver
        })
    }

    /// What CubeCL's SPIR-V compiler and the kernels need, and a device of Vulkan 1.3 may be without.
    fn lacks(&self, device: vk::PhysicalDevice) -> Vec<&'static str> {
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut v11).push_next(&mut v12);
        let mut subgroups = vk::PhysicalDeviceSubgroupProperties::default();
        let mut sizes = vk::PhysicalDeviceSubgroupSizeControlProperties::default();
        let mut properties =
            vk::PhysicalDeviceProperties2::default().push_next(&mut subgroups).push_next(&mut sizes);
        // SAFETY: the device is of this instance, and these calls and structures are part of Vulkan 1.3.
        unsafe {
            self.instance.get_physical_device_features2(device, &mut features);
            self.instance.get_physical_device_properties2(device, &mut properties);
        }
        let base = features.features;
        let offers = |operations| {
            subgroups.supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
                && subgroups.supported_operations.contains(operations)
        };
        let needs = [
            ("the Vulkan memory model", v12.vulkan_memory_model & v12.vulkan_memory_model_device_scope != 0),
            ("buffer addresses", v12.buffer_device_address != 0),
            ("16-bit storage", v11.storage_buffer16_bit_access != 0),
            ("f16 arithmetic", v12.shader_float16 != 0),
            ("int16 arithmetic", base.shader_int16 != 0),
            ("subgroup shuffles", offers(vk::SubgroupFeatureFlags::SHUFFLE)),
            ("subgroup arithmetic", offers(vk::SubgroupFeatureFlags::ARITHMETIC)),
            ("subgroups of 8 or more", sizes.min_subgroup_size >= 8),
        ];
        needs.into_iter().filter(|(_, met)| !met).map(|(need, _)| need).collect()
    }

    /// The size and the free part of the heap that CubeCL uses: that of the first local memory type.
    fn memory(&self, device: vk::PhysicalDevice) -> (u64, Option<u64>) {
        // SAFETY: the device is of this instance.
        let memory = unsafe { self.instance.get_physical_device_memory_properties(device) };
        let mut types = memory.memory_types_as_slice().iter();
        let local = types.find(|kind| kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL));
        let heap = local.map_or(0, |kind| kind.heap_index as usize % vk::MAX_MEMORY_HEAPS);
        let size = memory.memory_heaps[heap].size;
        if self.properties(device).api_version < vk::API_VERSION_1_1
            || !self.supports(device, ash::ext::memory_budget::NAME)
        {
            return (size, None);
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device is of this instance, and knows the call and the structure.
        unsafe { self.instance.get_physical_device_memory_properties2(device, &mut all) };
        (size, Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]).min(size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter(kind: Kind) -> Adapter {
        let (name, driver, version) = (String::new(), String::new(), vk::API_VERSION_1_3);
        Adapter { name, kind: Some(kind), version, driver, memory: 0, hidden: None, lacks: Vec::new() }
    }

    #[test]
    fn each_kind_counts_from_zero_without_those_that_wgpu_hides() {
        let cards = cards(&[
            adapter(Kind::Integrated),
            Adapter { hidden: Some("hidden"), ..adapter(Kind::Discrete) },
            Adapter { lacks: vec!["f16 arithmetic", "16-bit storage"], ..adapter(Kind::Discrete) },
            adapter(Kind::Discrete),
            adapter(Kind::Software),
            adapter(Kind::Software),
        ]);
        let usable = cards.iter().filter(|card| card.problem.is_none());
        assert_eq!(
            usable.map(|card| (card.index, card.kind_index)).collect::<Vec<_>>(),
            [(0, 0), (3, 1), (4, 0)]
        );
        assert_eq!(cards[2].problem.as_ref().unwrap().what, "it lacks f16 arithmetic, 16-bit storage");
    }
}

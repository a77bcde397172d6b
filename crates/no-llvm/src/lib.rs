//! Stands in for `cubecl-llvm`, whose build script downloads an LLVM bundle.
//!
//! `cubecl-cuda` and `cubecl-hip` always depend on that crate, but Portfire has them compile through
//! NVRTC and hiprtc, which never call it. So this crate has the names that they import and no compiler.

use cubecl_core::ir::{amd::GfxArch, nvidia::SmArch};
use cubecl_core::prelude::KernelDefinition;
use cubecl_server::{compiler::CompilationError, kernel::BufferIOAttr};

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

impl PlironCompiler {
    pub fn compile(
        &mut self,
        _kernel: KernelDefinition,
        _options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        Err(CompilationError::Generic {
            reason: "this build has no LLVM: enable CubeCL's `cuda-cpp` and `hip-cpp` features".into(),
            backtrace: Default::default(),
        })
    }

    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }
}

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    AmdGpu,
    Nvptx,
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<GfxArch>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<nvptx::ptx_version::PtxVersion>,
    pub grid_constants: bool,
    /// Keeps `..Default::default()` meaningful in callers that set every other field.
    pub rest: (),
}

pub enum PlironArtifact {
    AmdGpuCode(AmdGpuModule),
    NvptxCode(NvptxModule),
}

#[derive(Debug)]
pub struct AmdGpuModule {
    pub code_object: Vec<u8>,
    pub io: Vec<BufferIOAttr>,
    pub ir: String,
    pub shared_memory_size: usize,
}

#[derive(Debug)]
pub struct NvptxModule {
    pub ptx: Vec<core::ffi::c_char>,
    pub io: Vec<BufferIOAttr>,
    pub ir: String,
    pub shared_memory_size: usize,
}

pub mod nvptx {
    pub mod ptx_version {
        /// Has no values: no driver is offered a PTX version.
        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            pub fn for_driver(_driver: i32) -> Option<Self> {
                None
            }
        }

        impl core::fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        use cubecl_core::ir::{DeviceProperties, amd::AmdWmma};

        pub enum GpuTarget {
            AmdGpu { wmma: Option<AmdWmma> },
            Nvptx,
        }

        /// Nothing is lowered here, so there is nothing to restrict.
        pub fn restrict_features(_properties: &mut DeviceProperties, _target: GpuTarget) {}
    }
}

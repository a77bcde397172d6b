//! Loading an NVRTC that suits the driver and the cards, so that cudarc gets that one.
//! The calls are ours because cudarc keeps the first NVRTC that it finds, and cannot try another.

use std::ffi::c_int;
use std::path::PathBuf;

use libloading::Library;

use super::toolkit::Toolkit;
use crate::Problem;

/// The names that cudarc tries, in its order. A library that is already loaded answers to its own name, from
/// whatever folder it came.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11"]
};

pub struct Compiler {
    pub version: [u32; 2],
    /// 90 for `sm_90`.
    pub capabilities: Vec<c_int>,
    /// Empty where only the system's loader knows.
    pub path: PathBuf,
    _libraries: Vec<Library>,
}

impl Compiler {
    /// The first NVRTC whose output `driver` can load, and that knows one of the cards' `capabilities`.
    pub fn find(toolkits: &[Toolkit], driver: [u32; 2], capabilities: &[c_int]) -> Result<Self, Problem> {
        let mut first_fault = None;
        // Last comes whatever the loader's cache knows of.
        for toolkit in toolkits.iter().map(Some).chain([None]) {
            match Self::load(toolkit, driver).and_then(|compiler| compiler.check(driver, capabilities)) {
                Ok(compiler) => return Ok(compiler),
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        Err(Problem::new(first_fault.unwrap_or_default(), install(driver)))
    }

    fn load(toolkit: Option<&Toolkit>, driver: [u32; 2]) -> Result<Self, String> {
        let mut libraries = Vec::new();
        if let Some(Toolkit { compiler, builtins }) = toolkit {
            // A library may not unload, and would then stand in the way of a later one of the same name.
            if let Some(&[major, minor, ..]) =
                builtins.as_ref().map(|file| &file.version[..]).filter(|_| cfg!(unix))
            {
                check_version([major, minor], driver)?;
            }
            for file in builtins.iter().chain([compiler]) {
                // SAFETY: the file has the name of NVIDIA's library, and lies where CUDA is installed.
                let library = unsafe { Library::new(&file.path) };
                libraries.push(
                    library.map_err(|cause| format!("{} cannot be loaded: {cause}", file.path.display()))?,
                );
            }
        }
        // SAFETY: these are the names of NVIDIA's library.
        let library = NAMES.iter().find_map(|name| unsafe { Library::new(name) }.ok());
        let library =
            library.ok_or("CUDA's compiler library, NVRTC, was not found in a release that can be used")?;
        let (version, capabilities) = describe(&library).ok_or("NVRTC is too old")?;
        libraries.push(library);
        let path = toolkit.map(|toolkit| toolkit.compiler.path.clone()).unwrap_or_default();
        Ok(Self { version, capabilities, path, _libraries: libraries })
    }

    fn check(self, driver: [u32; 2], capabilities: &[c_int]) -> Result<Self, String> {
        check_version(self.version, driver)?;
        match capabilities {
            [first, ..] if !capabilities.iter().any(|card| self.capabilities.contains(card)) => {
                Err(self.refusal(*first))
            }
            _ => Ok(self),
        }
    }

    pub fn refusal(&self, capability: c_int) -> String {
        let [major, minor] = self.version;
        format!("NVRTC {major}.{minor} cannot compile for sm_{capability}")
    }
}

/// CubeCL hands the driver PTX, which a driver takes only from its own release of CUDA or an older one.
fn check_version(version @ [major, minor]: [u32; 2], driver: [u32; 2]) -> Result<(), String> {
    if major < super::OLDEST {
        Err(format!("NVRTC {major}.{minor} is too old"))
    } else if version > driver {
        Err(format!(
            "NVRTC {major}.{minor} is newer than the driver, which supports CUDA {}.{}",
            driver[0], driver[1]
        ))
    } else {
        Ok(())
    }
}

fn describe(library: &Library) -> Option<([u32; 2], Vec<c_int>)> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let succeeded = |status| (status == 0).then_some(());
    let (mut major, mut minor, mut count) = (0, 0, 0);
    // SAFETY: the signatures are those of nvrtc.h, and the list has the length that NVRTC asked for.
    unsafe {
        succeeded(library.get::<Version>(b"nvrtcVersion").ok()?(&mut major, &mut minor))?;
        succeeded(library.get::<Query>(b"nvrtcGetNumSupportedArchs").ok()?(&mut count))?;
        let mut capabilities = vec![0; count.try_into().ok()?];
        succeeded(library.get::<Query>(b"nvrtcGetSupportedArchs").ok()?(capabilities.as_mut_ptr()))?;
        Some(([major, minor].map(c_int::unsigned_abs), capabilities))
    }
}

/// How to get a compiler and headers that suit a driver of this release.
pub fn install([major, minor]: [u32; 2]) -> String {
    if cfg!(windows) && major < 13 {
        return "update NVIDIA's driver to version 580 or later, and install the CUDA 13 toolkit".into();
    }
    format!(
        "install the CUDA {major}.{minor} toolkit, or an older one that knows the card (the Python packages \
         of NVRTC and the CUDA runtime will do); set CUDA_PATH if it is in an unusual place"
    )
}

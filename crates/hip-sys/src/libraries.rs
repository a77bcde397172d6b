//! The two libraries that a process uses for the rest of its life.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use libloading::Library;

use crate::functions::EntryPoints;

/// The runtime and the compiler, for a program that does not call [`set_libraries`].
const USUAL_NAMES: &[[&str; 2]] = if cfg!(windows) {
    &[["amdhip64_7.dll", "hiprtc0700.dll"], ["amdhip64_6.dll", "hiprtc0604.dll"]]
} else {
    &[
        ["libamdhip64.so", "libhiprtc.so"],
        ["libamdhip64.so.7", "libhiprtc.so.7"],
        ["libamdhip64.so.6", "libhiprtc.so.6"],
    ]
};

static LOADED: OnceLock<Hip> = OnceLock::new();

pub(crate) struct Hip {
    pub(crate) entry_points: EntryPoints,
    include: PathBuf,
    _libraries: [Library; 2],
}

/// Loads the runtime (`amdhip64`) and the compiler (`hiprtc`). Kernels find headers in `include`, which
/// need not exist. After a failure another pair may be tried; after a success, calls change nothing.
///
/// # Safety
///
/// The files must be HIP's libraries: loading one runs its code.
pub unsafe fn set_libraries(runtime: &Path, compiler: &Path, include: &Path) -> Result<(), String> {
    if LOADED.get().is_none() {
        // SAFETY: the caller vouches for the files, which stay loaded beside their entry points.
        let hip = unsafe {
            let (runtime, compiler) = (open(runtime)?, open(compiler)?);
            let entry_points = EntryPoints::of(&runtime, &compiler)?;
            Hip { entry_points, include: include.into(), _libraries: [runtime, compiler] }
        };
        LOADED.get_or_init(|| hip);
    }
    Ok(())
}

pub fn is_available() -> bool {
    loaded().is_some()
}

pub fn get_hip_include_path() -> io::Result<String> {
    let hip = loaded().ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "ROCm was not found"))?;
    Ok(hip.include.to_string_lossy().into())
}

pub(crate) fn loaded() -> Option<&'static Hip> {
    LOADED.get().or_else(load_by_usual_names)
}

fn load_by_usual_names() -> Option<&'static Hip> {
    let root = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(env::var_os).find(|root| !root.is_empty());
    let root = PathBuf::from(root.unwrap_or("/opt/rocm".into()));
    // A name with no folder is for the system's loader to find.
    for folder in [root.join(if cfg!(windows) { "bin" } else { "lib" }), PathBuf::new()] {
        for names in USUAL_NAMES {
            let [runtime, compiler] = names.map(|name| folder.join(name));
            // SAFETY: these are the names of HIP's libraries.
            if unsafe { set_libraries(&runtime, &compiler, &root.join("include")) }.is_ok() {
                return LOADED.get();
            }
        }
    }
    None
}

unsafe fn open(path: &Path) -> Result<Library, String> {
    #[cfg(windows)]
    if path.is_absolute() {
        use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
        // SAFETY: the caller vouches for the file. The flag finds the libraries that lie beside it.
        let library = unsafe { Library::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH) };
        return library.map(Into::into).map_err(describe);
    }
    // SAFETY: the caller vouches for the file.
    unsafe { Library::new(path) }.map_err(describe)
}

/// `F` must be the type of the function called `name`.
pub(crate) unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller gives the right type.
    unsafe { library.get(name.as_bytes()) }.map(|found| *found).map_err(|_| format!("it has no {name}"))
}

/// On Windows the cause is only in the error's source.
fn describe(error: libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

//! Finding ROCm.

use std::path::{Path, PathBuf};

use crate::places::{LibraryFile, Places, distinct, under};

/// A folder that has the HIP runtime.
#[derive(Debug)]
pub struct Install {
    pub folder: PathBuf,
    pub runtime: LibraryFile,
    pub compiler: Option<LibraryFile>,
    /// What hiprtc loads by name when it compiles, which Windows does not look for beside it.
    pub companions: Vec<LibraryFile>,
    /// Portfire's kernels need no headers, so this may not exist.
    pub include: PathBuf,
}

/// Every install, the most deliberate first.
pub fn installs(places: &Places) -> Vec<Install> {
    let subfolders: &[&str] = if places.windows { &["bin", ""] } else { &["lib", "lib64", ""] };
    let libraries = |roots: Vec<PathBuf>| under(&roots, subfolders);
    let folders = [
        libraries(places.named_by(&["ROCM_PATH", "HIP_PATH", "ROCM_HOME"])),
        places.named_by(&["LD_LIBRARY_PATH"]),
        libraries(places.matching(&["opt/rocm", "opt/rocm/core*", "opt/rocm-*"])),
        libraries(under(&places.named_by(&["PROGRAMFILES"]), &["AMD/ROCm/*"])),
        places.loader_folders(),
        libraries(under(&places.environments(), &["", "Library"])),
        // AMD's own packages, and the copy that PyTorch for ROCm carries.
        libraries(under(&places.python_packages(), &["_rocm_sdk_core", "_rocm_sdk_devel", "torch"])),
    ];
    distinct(folders.concat()).into_iter().filter_map(|folder| install_in(places, folder)).collect()
}

fn install_in(places: &Places, folder: PathBuf) -> Option<Install> {
    let runtime = places.library(&folder, "amdhip64")?;
    let library = |stem| places.library(&folder, stem);
    let companions: &[&str] = if places.windows { &["hiprtc-builtins", "amd_comgr"] } else { &[] };
    let companions = companions.iter().copied().filter_map(library).collect();
    Some(Install { runtime, compiler: library("hiprtc"), companions, include: include_for(&folder), folder })
}

/// Headers lie beside `lib`, which is two folders up from Debian's `lib/x86_64-linux-gnu`.
fn include_for(folder: &Path) -> PathBuf {
    let mut candidates = folder.ancestors().take(3).map(|root| root.join("include"));
    candidates
        .find(|include| include.join("hip").is_dir())
        .unwrap_or_else(|| folder.with_file_name("include"))
}

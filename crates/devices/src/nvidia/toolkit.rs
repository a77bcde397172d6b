//! Finding NVRTC and CUDA's headers.

use std::env;
use std::path::{Path, PathBuf};

use crate::places::{LibraryFile, Places, distinct, under};

/// A folder that has NVRTC.
#[derive(Debug)]
pub struct Toolkit {
    pub compiler: LibraryFile,
    /// NVRTC loads this by name when it compiles. On Linux the name gives the release: `.so.12.8`.
    pub builtins: Option<LibraryFile>,
}

/// Folders that may hold `lib` and `include`, the most deliberate first.
fn roots(places: &Places) -> Vec<PathBuf> {
    let with_targets = |roots: Vec<PathBuf>| under(&roots, &["", "targets/*", "Library"]);
    let roots = [
        with_targets(places.named_by(&["CUDA_PATH", "CUDA_HOME"])),
        places.matching(&["usr/local/cuda", "usr/local/cuda-*", "opt/cuda"]),
        under(&places.named_by(&["PROGRAMFILES"]), &["NVIDIA GPU Computing Toolkit/CUDA/*"]),
        with_targets(places.environments()),
        // CUDA 13's Python packages share `cu13`; 12's have a folder each, such as `cuda_nvrtc`.
        under(&places.python_packages(), &["nvidia/cu*"]),
        places.matching(&["usr"]),
    ];
    distinct(roots.concat())
}

pub fn toolkits(places: &Places) -> Vec<Toolkit> {
    let subfolders: &[&str] =
        if places.windows { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib64", "lib"] };
    let folders =
        [places.named_by(&["LD_LIBRARY_PATH"]), under(&roots(places), subfolders), places.loader_folders()];
    let toolkit_in = |folder: PathBuf| {
        let compiler = places.library(&folder, "nvrtc")?;
        Some(Toolkit { compiler, builtins: places.library(&folder, "nvrtc-builtins") })
    };
    distinct(folders.concat()).into_iter().filter_map(toolkit_in).collect()
}

/// Where the headers are that kernels include.
#[derive(Debug, PartialEq)]
pub enum Headers {
    WhereCubeclLooks,
    /// `CUDA_PATH` must be set to this.
    Under(PathBuf),
}

/// Of several sets of headers, the one nearest to `compiler` is taken, as most likely of its release.
pub fn headers(places: &Places, compiler: &Path) -> Option<Headers> {
    let has_headers = |root: &PathBuf| HEADERS.iter().all(|name| root.join("include").join(name).is_file());
    if cubecl_root(places).as_ref().is_some_and(has_headers) {
        return Some(Headers::WhereCubeclLooks);
    }
    let beside = compiler.ancestors().skip(2).take(2).map(Path::to_owned);
    let nearness = |root: &PathBuf| root.iter().zip(compiler).take_while(|(a, b)| a == b).count();
    // CubeCL panics on a path that is not Unicode.
    let usable = beside.chain(roots(places)).filter(has_headers).filter(|root| root.to_str().is_some());
    usable.min_by_key(|root| std::cmp::Reverse(nearness(root))).map(Headers::Under)
}

const HEADERS: [&str; 2] = ["cuda_runtime.h", "cuda_fp16.h"];

/// The one folder in which `cubecl-cuda` looks for `include`.
fn cubecl_root(places: &Places) -> Option<PathBuf> {
    if let Some(path) = places.variables.get(std::ffi::OsStr::new("CUDA_PATH")).and_then(|path| path.to_str())
    {
        return Some(path.into());
    }
    let usual = places.matching(&["usr/local/cuda", "opt/cuda"]).into_iter().next();
    usual
        .or_else(|| places.path("usr/bin/nvcc").exists().then(|| places.path("usr")))
        .filter(|_| env::consts::OS == "linux")
}

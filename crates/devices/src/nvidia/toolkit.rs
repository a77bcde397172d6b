//! Finding NVRTC and CUDA's headers.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs;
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

/// The headers that kernels include.
#[derive(Debug, PartialEq)]
pub struct Headers {
    /// The folder that holds `include`.
    pub root: PathBuf,
    pub known_to_cubecl: bool,
    /// Whether they serve Burn's own matrix product too. Python's runtime package alone does not.
    pub complete: bool,
}

/// Prefers a set of the compiler's `major` release, then a complete one, then the one that CubeCL finds, then
/// the nearest to the `compiler` file.
pub fn headers(places: &Places, compiler: &Path, major: u32) -> Option<Headers> {
    let cubecl = cubecl_root(places);
    let has = |root: &Path, header| root.join("include").join(header).is_file();
    let beside = compiler.ancestors().skip(2).take(2).filter(|root| root.is_absolute()).map(Path::to_owned);
    let roots = cubecl.clone().into_iter().chain(beside).chain(roots(places));
    // CubeCL panics on a path that is not Unicode.
    let usable = roots.filter(|root| has(root, "cuda_fp16.h") && root.to_str().is_some());
    let sets = usable.map(|root| Headers {
        known_to_cubecl: cubecl.as_ref() == Some(&root),
        complete: has(&root, "crt/mma.h"),
        root,
    });
    sets.min_by_key(|set| {
        let nearness = set.root.iter().zip(compiler).take_while(|(a, b)| a == b).count();
        Reverse((major_release(&set.root) == Some(major), set.complete, set.known_to_cubecl, nearness))
    })
}

fn major_release(root: &Path) -> Option<u32> {
    let header = fs::read_to_string(root.join("include/cuda_runtime_api.h")).ok()?;
    let version = header.lines().find_map(|line| line.strip_prefix("#define CUDART_VERSION"))?;
    Some(version.trim().parse::<u32>().ok()? / 1000)
}

/// The one folder in which `cubecl-cuda` looks for `include`.
fn cubecl_root(places: &Places) -> Option<PathBuf> {
    match places.variables.get(OsStr::new("CUDA_PATH")).and_then(|path| path.to_str()) {
        Some(path) => Some(path.into()),
        None if places.windows => None,
        None => {
            let distribution = places.path("usr/bin/nvcc").exists().then(|| places.path("usr"));
            places.matching(&["usr/local/cuda", "opt/cuda"]).into_iter().next().or(distribution)
        }
    }
}

//! Where compiled kernels are kept.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// In the user's cache folder, unless the program has set CubeCL up itself.
pub(super) fn set_up() {
    static LOCK: OnceLock<Option<File>> = OnceLock::new();
    LOCK.get_or_init(|| {
        let mut config = CubeClRuntimeConfig::default();
        let lock = dirs::cache_dir().and_then(|cache| {
            let (folder, lock) = claim(&cache.join("portfire").join("kernels"));
            config.compilation.cache = true;
            config.environment.path = CacheConfig::Directory(folder);
            lock
        });
        CubeClRuntimeConfig::try_set(config.override_from_env());
        lock
    });
}

/// The first numbered folder that no other process has. CubeCL's database can panic when two use it at once.
fn claim(root: &Path) -> (PathBuf, Option<File>) {
    let claimed = (0..).map(|number: u32| root.join(number.to_string())).find_map(|folder| {
        // Where nothing can be written, CubeCL only reads.
        let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock"))).ok();
        let is_taken = matches!(lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)));
        (!is_taken).then_some((folder, lock))
    });
    claimed.expect("processes are fewer than numbers")
}

#[cfg(test)]
mod tests {
    use super::claim;

    #[test]
    fn a_folder_has_one_holder_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| claim(root.path()));
        assert_eq!([&first.0, &second.0], [&root.path().join("0"), &root.path().join("1")]);
        drop(first);
        assert_eq!(claim(root.path()).0, root.path().join("0"));
    }
}

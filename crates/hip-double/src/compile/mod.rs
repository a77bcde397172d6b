//! A kernel's two compilations, and their cache.

pub mod amd;
pub mod host;

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Code, Result};

pub fn digest(content: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Makes a file unless it exists. `write` works on a draft, so racing processes never see half a file.
pub fn once(path: &Path, write: impl FnOnce(&Path) -> Result) -> Result {
    static DRAFTS: AtomicUsize = AtomicUsize::new(0);
    if path.exists() {
        return Ok(());
    }
    let failed = |error| Code::OperatingSystem.because(format!("cannot write {}: {error}", path.display()));
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    let number = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let draft = path.with_extension(format!("{}-{number}.draft", std::process::id()));
    write(&draft)?;
    fs::rename(draft, path).map_err(failed)
}

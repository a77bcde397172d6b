//! One repository in the hub cache.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/FILE` links to it, and `refs/main` names a commit.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use hf_hub::{Cache, Repo};

use crate::{Error, Result};

pub(super) struct Store {
    folder: PathBuf,
    locks: PathBuf,
}

impl Store {
    pub fn new(cache: &Cache, name: &str) -> Self {
        let folder = Repo::model(name.into()).folder_name();
        Self { folder: cache.path().join(&folder), locks: cache.path().join(".locks").join(&folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The current one, then the others from the newest: a GGUF file may be in an older one only.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let current = self.current().map(|commit| self.snapshot(&commit));
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut snapshots: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
        snapshots.sort_by_cached_key(|path| {
            Reverse((Some(path) == current.as_ref(), path.metadata().and_then(|about| about.modified()).ok()))
        });
        snapshots
    }

    fn current(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().into())
    }

    /// Writes nothing when nothing changes, so that a read-only cache serves.
    pub fn set_current(&self, commit: &str) -> Result<()> {
        let _lock = match self.current() {
            Some(current) if current == commit => return Ok(()),
            _ => self.lock("refs")?,
        };
        let (draft, path) = (self.locks.join("main"), self.folder.join("refs/main"));
        create_parent(&path)?;
        fs::write(&draft, commit).and_then(|()| fs::rename(&draft, &path)).map_err(Error::io(&path))
    }

    pub fn blob(&self, etag: &str) -> Result<PathBuf> {
        let path = self.folder.join("blobs").join(etag);
        create_parent(&path)?;
        Ok(path)
    }

    /// Waits for any other program that holds it. Dropping the file releases it.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        create_parent(&path)?;
        let file = File::create(&path).map_err(Error::io(&path))?;
        if file.try_lock().is_err() {
            log::warn!("waiting for another program's download, which holds {}", path.display());
            file.lock().map_err(Error::io(&path))?;
        }
        Ok(file)
    }

    /// The link is relative, so that the cache can be moved.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        create_parent(&path)?;
        let blob = format!("{}blobs/{etag}", "../".repeat(Path::new(file).components().count() + 1));
        // A link may be there already, left dangling by a deleted blob.
        let replace = || -> io::Result<()> {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                #[cfg(unix)]
                _ => std::os::unix::fs::symlink(&blob, &path),
                // A symbolic link takes a privilege there.
                #[cfg(windows)]
                _ => fs::hard_link(path.with_file_name(&blob), &path),
            }
        };
        replace().map_err(Error::io(&path))
    }
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.with_file_name("");
    fs::create_dir_all(&parent).map_err(Error::io(&parent))
}

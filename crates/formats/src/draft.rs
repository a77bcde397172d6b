//! Files that get their names only once they are whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{NamedTempFile, PathPersistError};

/// A file under a name of its own, beside the one that it is to have. Dropping it removes it.
pub struct Draft {
    file: NamedTempFile,
    destination: PathBuf,
    _listed: Listed,
}

impl Draft {
    pub fn beside(destination: &Path) -> io::Result<Self> {
        let name = destination.file_name().unwrap_or_default();
        let mut unfinished = unfinished();
        // With the permissions of any new file, and not a temporary one's.
        let file = tempfile::Builder::new()
            .prefix(name)
            .suffix(".partial")
            .make_in(destination.parent().unwrap_or(Path::new(".")), |path| File::create_new(path))?;
        unfinished.push(file.path().into());
        Ok(Self { _listed: Listed(file.path().into()), file, destination: destination.into() })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Takes the place of whatever has the name.
    pub fn replace(self) -> io::Result<()> {
        Ok(self.file.into_temp_path().persist(&self.destination)?)
    }

    /// Fails if anything has the name, however lately it came.
    pub fn create_new(self) -> io::Result<()> {
        let Err(PathPersistError { path, .. }) =
            self.file.into_temp_path().persist_noclobber(&self.destination)
        else {
            return Ok(());
        };
        if self.destination.symlink_metadata().is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        // A mounted bucket has neither links nor a rename that refuses to replace.
        Ok(path.persist(&self.destination)?)
    }

    /// For a process that is about to exit with no unwinding. A thread that then makes or drops a draft
    /// waits for that exit.
    pub fn abandon_all() {
        let unfinished = unfinished();
        for path in &*unfinished {
            fs::remove_file(path).ok();
        }
        mem::forget(unfinished);
    }
}

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place among the unfinished drafts.
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != self.0);
    }
}

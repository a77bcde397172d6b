//! Machines for tests.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::places::Places;

/// A file system in a temporary folder.
pub struct Tree {
    pub places: Places,
    _folder: TempDir,
}

impl Tree {
    /// With `files` empty. Each of `variables` names a folder of the tree.
    pub fn new(files: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let root = folder.path().to_owned();
        let variables = variables.iter().map(|&(name, path)| (name.into(), root.join(path).into())).collect();
        let tree = Self {
            places: Places { root, variables, program: None, interpreter_path: Vec::new(), windows: false },
            _folder: folder,
        };
        files.iter().for_each(|file| tree.write(file, ""));
        tree
    }

    pub fn on_windows(mut self) -> Self {
        self.places.windows = true;
        self
    }

    pub fn write(&self, file: &str, text: &str) {
        let path = self.places.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn within(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.places.root).unwrap().into()
    }
}

//! From what the user typed to files on this machine.

use std::path::{Path, PathBuf};

use crate::hub::Hub;
use crate::layout::{self, INDEX, Layout, WEIGHTS};
use crate::{Error, Result};

#[derive(Debug, PartialEq)]
pub(crate) enum Location {
    /// A folder.
    Safetensors(PathBuf),
    Gguf(PathBuf),
}

impl Location {
    pub fn new(folder: &Path, layout: Layout) -> Self {
        match layout {
            Layout::Safetensors => Self::Safetensors(folder.into()),
            Layout::Gguf(file) => Self::Gguf(folder.join(file)),
        }
    }
}

/// What exists on this machine comes before a hub name.
pub(crate) fn locate(model: &str, hub: impl FnOnce() -> Result<Hub>) -> Result<Location> {
    let path = Path::new(model);
    if path.exists() && !path.is_dir() {
        return file(path);
    }
    // The colon in `C:\models` is a drive's.
    let (name, wanted) = match model.rsplit_once(':').filter(|(_, rest)| !rest.starts_with(['/', '\\'])) {
        Some((name, wanted)) if !path.exists() && !wanted.is_empty() => (name, Some(wanted)),
        _ => (model, None),
    };
    let folder = Path::new(name);
    if folder.is_dir() {
        Ok(Location::new(folder, layout::choose(name, &layout::files_in(folder)?, wanted)?))
    } else if is_hub_name(name) {
        hub()?.fetch(name, wanted)
    } else {
        let problem = "does not exist\n  give a folder, a .gguf file, or a hub name in the form owner/model";
        Err(Error::model(format!("`{model}`"), problem))
    }
}

fn file(path: &Path) -> Result<Location> {
    if path.ends_with(WEIGHTS) || path.ends_with(INDEX) {
        Ok(Location::Safetensors(path.with_file_name("")))
    } else if path.extension().is_some_and(|ending| ending == "safetensors" || ending == "json") {
        Err(Error::file(path, "is only a part of a model\n  give its folder instead"))
    } else {
        // Whatever its name: Ollama keeps GGUF files under their hashes.
        Ok(Location::Gguf(path.into()))
    }
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    // `models/tiny.gguf` is far more often a mistyped path than a repository.
    !name.ends_with(".gguf") && name.split('/').count() <= 2 && name.split('/').all(is_word)
}

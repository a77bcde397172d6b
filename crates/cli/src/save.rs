//! Writing a text file whole, or not at all.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use portfire_formats::Draft;

/// Made ahead of the work, so that a path that cannot be written fails at once.
pub fn begin(path: &Path) -> Result<impl FnOnce(&str) -> Result<()>> {
    let name = move || path.display().to_string();
    let draft = Draft::beside(path).with_context(name)?;
    let write = move |text: &str| -> io::Result<()> {
        draft.file().write_all(text.as_bytes())?;
        draft.replace()
    };
    Ok(move |text: &str| write(text).with_context(name))
}

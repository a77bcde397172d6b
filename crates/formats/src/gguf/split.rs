//! A model split over files named like `model-00002-of-00003.gguf`.

use std::path::{Path, PathBuf};

use super::Metadata;
use crate::{Error, Result};

/// The names of all parts, given that of any one. A whole file is its own only part.
pub(crate) fn parts(name: &str) -> Vec<String> {
    match stem_and_count(name) {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.into()],
    }
}

pub(crate) fn paths(path: &Path) -> Vec<PathBuf> {
    match path.to_str() {
        Some(name) => parts(name).into_iter().map(PathBuf::from).collect(),
        None => vec![path.into()],
    }
}

fn stem_and_count(name: &str) -> Option<(&str, u32)> {
    let number = |digits: &str| digits.parse().ok().filter(|&number| digits.len() == 5 && number > 0);
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let count = number(count)?;
    (number(part)? <= count).then_some((stem, count))
}

/// Checks that a file is the part that its name says.
pub(crate) fn check_place(path: &Path, metadata: &Metadata, index: usize, count: usize) -> Result<()> {
    // A file merged from parts has a count of zero.
    let own_count = metadata.integer("split.count").unwrap_or(0).max(1);
    let own_part = metadata.integer("split.no").unwrap_or(0).saturating_add(1);
    if (own_part, own_count) == (index as i64 + 1, count as i64) {
        return Ok(());
    }
    let problem = format!(
        "is part {own_part} of {own_count}, which its name does not say\n  \
         keep the parts in one folder, under names that end like -{own_part:05}-of-{own_count:05}.gguf"
    );
    Err(Error::file(path, problem))
}

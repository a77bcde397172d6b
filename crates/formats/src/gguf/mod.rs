//! llama.cpp's file format, read as if it were the Hugging Face checkpoint that it was made from.

mod architecture;
mod header;
mod metadata;
mod rope;
mod settings;
pub(crate) mod split;
mod types;

use std::path::Path;
use std::sync::Arc;

pub use metadata::Metadata;

use crate::file::ModelFile;
use crate::stored::{self, Tensors};
use crate::{Config, Error, Result};
use architecture::Architecture;
use header::Header;

/// `path` is a whole file, or any part of a split one.
pub(crate) fn open(path: &Path) -> Result<(Config, Tensors, Metadata)> {
    let (mut metadata, mut tensors) = (Metadata::default(), Tensors::new());
    let parts = split::paths(path);
    for (index, part) in parts.iter().enumerate() {
        let own = read(part, &mut tensors)?;
        split::check_place(part, &own, index, parts.len())?;
        if index == 0 {
            metadata = own;
        }
    }
    if let Some(count) = metadata.integer("split.tensors.count").filter(|&n| n != tensors.len() as i64) {
        return Err(Error::damaged(path, format!("its parts hold {} tensors of {count}", tensors.len())));
    }
    let architecture = Architecture::of(path, &metadata)?;
    let config = settings::config(path, &metadata, architecture, &mut tensors)?;
    let tensors = architecture.translate(tensors, &config)?;
    Ok((config, tensors, metadata))
}

fn read(path: &Path, tensors: &mut Tensors) -> Result<Metadata> {
    let file = Arc::new(ModelFile::open(path)?);
    let header = Header::parse(path, &file.map_all()?)?;
    for entry in header.entries {
        stored::add(tensors, &file, entry.name, entry.info, header.data_start.saturating_add(entry.offset))?;
    }
    Ok(header.metadata)
}

//! llama.cpp's file format, read as if it were the Hugging Face checkpoint that it was made from.

mod architecture;
mod fields;
mod header;
mod metadata;
mod rope;
mod settings;
pub(crate) mod split;
mod types;

use std::path::Path;
use std::sync::Arc;

pub(crate) use architecture::{Architecture, layer_parts};
pub(crate) use fields::Contents;
pub use fields::{Field, Fields};
pub(crate) use header::MAX_DIMENSIONS;
pub use metadata::Metadata;
pub(crate) use settings::GRANITE_SCALES;

use crate::file::ModelFile;
use crate::stored::{self, Tensors};
use crate::{Config, Error, Result};
use header::Header;

/// The architecture of a model that llama.cpp does not know. Its tensors keep their own names.
pub(crate) const CUSTOM: &str = "portfire";
/// Such a model's `config.json`.
pub(crate) const CUSTOM_CONFIG: &str = "portfire.config";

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
    if metadata.string("general.architecture") == Some(CUSTOM) {
        let values = serde_json::from_str(metadata.string(CUSTOM_CONFIG).unwrap_or_default());
        let values = values.map_err(|error| Error::damaged(path, format!("`{CUSTOM_CONFIG}`: {error}")))?;
        return Ok((Config::new(path, values)?, tensors, metadata));
    }
    let architecture = Architecture::of(path, &metadata)?;
    let config = settings::config(path, &metadata, architecture, &mut tensors)?;
    let tensors = architecture.translate(tensors, &config)?;
    Ok((config, tensors, metadata))
}

/// The keys and values of a file, or of the first of its parts, as they are stored.
pub(crate) fn fields(path: &Path) -> Result<Fields> {
    let path = &split::paths(path)[0];
    let bytes = ModelFile::open(path)?.map_all()?;
    let values = Header::parse(path, &bytes)?.values;
    Ok(Fields(values.into_iter().map(|(key, place)| (key, bytes[place].into())).collect()))
}

fn read(path: &Path, tensors: &mut Tensors) -> Result<Metadata> {
    let file = Arc::new(ModelFile::open(path)?);
    let header = Header::parse(path, &file.map_all()?)?;
    for entry in header.entries {
        stored::add(tensors, &file, entry.name, entry.info, header.data_start.saturating_add(entry.offset))?;
    }
    Ok(header.metadata)
}

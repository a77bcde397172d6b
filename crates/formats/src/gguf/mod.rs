//! llama.cpp's file format, read as if it were the Hugging Face checkpoint that it was made from.

mod architecture;
mod fields;
mod header;
mod metadata;
mod part;
mod rope;
mod settings;
pub(crate) mod split;
mod types;

use std::path::Path;

pub(crate) use architecture::{Architecture, layer_parts};
pub(crate) use fields::Contents;
pub use fields::{Field, Fields};
pub(crate) use header::MAX_DIMENSIONS;
pub use metadata::Metadata;
pub use part::Part;
pub(crate) use settings::GRANITE_SCALES;

use crate::file::ModelFile;
use crate::stored::Tensors;
use crate::{Config, Error, Result};
use header::Header;

/// The architecture of a model that llama.cpp does not know. Its tensors keep their own names.
pub(crate) const CUSTOM: &str = "portfire";
/// Such a model's `config.json`.
pub(crate) const CUSTOM_CONFIG: &str = "portfire.config";

/// `path` is a whole file, or any part of a split one.
pub(crate) fn open(path: &Path) -> Result<(Config, Tensors, Metadata)> {
    assemble(path, split::paths(path).iter().map(|path| Part::open(path)))
}

/// The settings of a model that is yet to be downloaded, refused as they would be afterwards. They lack the
/// rotary factors, which GGUF keeps among the tensors.
pub fn preview(name: &Path, parts: Vec<Part>) -> Result<Config> {
    Ok(assemble(name, parts.into_iter().map(Ok))?.0)
}

fn assemble(
    path: &Path,
    parts: impl ExactSizeIterator<Item = Result<Part>>,
) -> Result<(Config, Tensors, Metadata)> {
    let (mut metadata, mut tensors, count) = (Metadata::default(), Tensors::new(), parts.len());
    for (index, part) in parts.enumerate() {
        let part = part?;
        split::check_place(part.path(), part.metadata(), index, count)?;
        let own = part.add_tensors(&mut tensors)?;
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

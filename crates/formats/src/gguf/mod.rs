//! llama.cpp's file format: its header, its keys and its parts.

mod fields;
mod header;
mod keys;
mod metadata;
mod part;
pub(crate) mod split;
mod types;

use std::path::Path;

pub(crate) use fields::Contents;
pub use fields::{Field, Fields};
pub(crate) use header::MAX_DIMENSIONS;
pub use keys::{GgufKeys, GgufWriter};
pub use metadata::Metadata;
pub(crate) use metadata::Value;
pub use part::Part;

use crate::Result;
use crate::file::ModelFile;
use header::Header;

/// The keys and values of a file, or of the first of its parts, as they are stored.
pub(crate) fn fields(path: &Path) -> Result<Fields> {
    let path = &split::paths(path)[0];
    let bytes = ModelFile::open(path)?.map_all()?;
    let values = Header::parse(path, &bytes)?.values;
    Ok(Fields(values.into_iter().map(|(key, place)| (key, bytes[place].into())).collect()))
}

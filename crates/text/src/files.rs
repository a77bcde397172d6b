//! The text and JSON files beside a model's weights, any of which may be absent.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use portfire_formats::read_json;
use serde_json::{Map, Value};

use crate::{Error, Result};

const MAX_TEMPLATE_BYTES: u64 = 16 << 20;

pub type JsonObject = Map<String, Value>;

/// The text without its byte-order mark, or `None` if there is no such file.
pub fn read_template(path: &Path) -> Result<Option<String>> {
    let text = match read_bounded(path) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Error::File { path: path.into(), reason: error.to_string() }),
    };
    if text.starts_with("version https://git-lfs") {
        let reason = "it is a Git LFS pointer\n  run `git lfs pull` in its folder".into();
        return Err(Error::File { path: path.into(), reason });
    }
    Ok(Some(text.trim_start_matches('\u{feff}').into()))
}

fn read_bounded(path: &Path) -> io::Result<String> {
    let too_large = || io::Error::other(format!("it is larger than {} MiB", MAX_TEMPLATE_BYTES >> 20));
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_TEMPLATE_BYTES {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let mut file = file.take(MAX_TEMPLATE_BYTES + 1);
    let text = io::read_to_string(&mut file)?;
    if file.limit() == 0 { Err(too_large()) } else { Ok(text) }
}

/// The file's entries other than nulls; none if there is no such file.
pub fn read_object(path: &Path) -> Result<JsonObject> {
    let mut object = if is_present(path)? { read_json(path)? } else { JsonObject::new() };
    object.retain(|_, value| !value.is_null());
    Ok(object)
}

pub fn is_present(path: &Path) -> Result<bool> {
    path.try_exists().map_err(|error| Error::File { path: path.into(), reason: error.to_string() })
}

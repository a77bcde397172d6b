//! One GGUF file: a whole model, or a part of a split one.

use std::path::Path;
use std::sync::Arc;

use super::Metadata;
use super::header::{Entry, Header};
use crate::file::ModelFile;
use crate::stored::{self, Tensors};
use crate::{Error, Result};

pub struct Part {
    file: Arc<ModelFile>,
    header: Header,
}

impl Part {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(ModelFile::open(path)?);
        Ok(Self { header: Header::parse(path, &file.map_all()?)?, file })
    }

    /// From the first bytes of a file of `len` that is elsewhere. `None` if its header goes on past them.
    pub fn from_start(name: &Path, start: &[u8], len: usize) -> Result<Option<Self>> {
        match Header::parse(name, start) {
            Err(Error::Truncated { .. }) if start.len() < len => Ok(None),
            header => Ok(Some(Self { header: header?, file: Arc::new(ModelFile::remote(name, len)) })),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(crate) fn metadata(&self) -> &Metadata {
        &self.header.metadata
    }

    /// A tensor's size is not stored. That each begins where the last one's padding ends, as llama.cpp
    /// demands too, is the only sign that their types and shapes are those of the bytes.
    pub(crate) fn add_tensors(self, tensors: &mut Tensors) -> Result<Metadata> {
        let Self { file, header: Header { metadata, entries, alignment, data_start, .. } } = self;
        let (mut end, mut previous) = (data_start, String::from("the header"));
        for Entry { name, info, offset } in entries {
            let start = data_start.saturating_add(offset);
            if start != end {
                let fault = if start < end { "overlaps" } else { "does not follow" };
                let detail = format!("{name}, at byte {start}, {fault} {previous}, which ends at byte {end}");
                return Err(Error::damaged(&file.path, detail));
            }
            previous = format!("{name}, {} {:?}", info.dtype, info.shape);
            end += stored::add(tensors, &file, name, info, start)?.next_multiple_of(alignment);
        }
        if file.len > end {
            let detail = format!("it has {} bytes, though {previous} comes last and ends at {end}", file.len);
            return Err(Error::damaged(&file.path, detail));
        }
        Ok(metadata)
    }
}

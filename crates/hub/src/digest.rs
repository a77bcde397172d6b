//! The hashes by which the hub names a file's content.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// In hexadecimal.
pub enum Digest {
    /// A small file's, which Git itself stores.
    GitBlob(String),
    /// A large file's.
    Sha256(String),
}

impl Digest {
    /// A mirror's ETag may be neither.
    pub fn of_etag(etag: &str) -> Option<Self> {
        match etag.len() {
            _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            40 => Some(Self::GitBlob(etag.into())),
            64 => Some(Self::Sha256(etag.into())),
            _ => None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::GitBlob(_) => "SHA-1",
            Self::Sha256(_) => "SHA-256",
        }
    }

    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        let file = File::open(path)?;
        let (expected, algorithm, prefix) = match self {
            Self::GitBlob(hex) => {
                (hex, &SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", file.metadata()?.len()))
            }
            Self::Sha256(hex) => (hex, &SHA256, String::new()),
        };
        let (mut hash, mut file) = (Context::new(algorithm), BufReader::with_capacity(1 << 18, file));
        hash.update(prefix.as_bytes());
        while let chunk @ [_, ..] = file.fill_buf()? {
            hash.update(chunk);
            let len = chunk.len();
            file.consume(len);
        }
        let found: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(found.eq_ignore_ascii_case(expected))
    }
}

//! One file from the hub into the cache, going on from wherever an earlier attempt stopped.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use hf_hub::api::Progress;
use indicatif::{DecimalBytes, ProgressBar};
use ring::digest::{Context, Digest, SHA256};

use super::client::{Client, Remote};
use super::store::Store;
use crate::layout::stays_inside;
use crate::{Error, Result};

/// Connections in a row that may break without getting further than any before them.
const FRUITLESS_ATTEMPTS: u32 = 3;

pub(super) fn ensure(client: &Client, store: &Store, name: &str, commit: &str, file: &str) -> Result<()> {
    if !stays_inside(file) {
        return Err(Error::model(name, format!("lists {file}, which is outside the model's folder")));
    }
    let path = store.snapshot(commit).join(file);
    if path.exists() {
        return Ok(());
    }
    let remote = client.describe(name, commit, file)?;
    let _lock = store.lock(&remote.etag)?;
    let blob = store.blob(&remote.etag)?;
    if !blob.exists() {
        let partial = blob.with_extension("incomplete");
        Download { client, name, file, remote: &remote, partial: &partial }.run()?;
        fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
    }
    // Whoever held the lock may have linked it, and be reading it now.
    if path.exists() {
        return Ok(());
    }
    store.link(commit, file, &remote.etag)
}

struct Download<'a> {
    client: &'a Client,
    name: &'a str,
    file: &'a str,
    remote: &'a Remote,
    partial: &'a Path,
}

impl Download<'_> {
    fn run(&self) -> Result<()> {
        let Self { name, file, remote, partial, .. } = *self;
        let io = Error::io(partial);
        // Not for appending: Windows cannot shorten such a file.
        let mut out = File::options().create(true).write(true).truncate(false).open(partial).map_err(&io)?;
        let mut have = out.metadata().map_err(&io)?.len();
        if have > remote.len {
            out.set_len(0).map_err(&io)?;
            have = 0;
        }
        // Drawn on standard error, and only on a terminal.
        let mut bar = ProgressBar::no_length();
        if bar.is_hidden() {
            log::info!("downloading {file} of {name} ({})", DecimalBytes(remote.len));
        }
        // The bar's style cuts a long label at a byte, which must not be inside a character.
        bar.init(remote.len as usize, &file.replace(|c: char| !c.is_ascii(), "?"));
        let (mut furthest, mut fruitless) = (have, 0);
        while have < remote.len {
            if fruitless == FRUITLESS_ATTEMPTS {
                let problem = format!(
                    "cannot be fetched: the download of {file} was truncated at byte {have} of {}\n  \
                     check the network and run the command again, which goes on from there",
                    remote.len
                );
                return Err(Error::model(name, problem));
            }
            have = self.append(&mut out, have, &bar)?;
            fruitless = if have > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(have);
        }
        bar.finish_and_clear();
        out.sync_all().map_err(&io)?;
        drop(out);
        self.verify()
    }

    /// A power cut can leave zeros in what an earlier attempt wrote, and such weights would still load.
    fn verify(&self) -> Result<()> {
        let (Some(sha256), io) = (&self.remote.sha256, Error::io(self.partial)) else { return Ok(()) };
        let mut file = BufReader::with_capacity(1 << 18, File::open(self.partial).map_err(&io)?);
        let mut digest = Context::new(&SHA256);
        while let chunk @ [_, ..] = file.fill_buf().map_err(&io)? {
            digest.update(chunk);
            let len = chunk.len();
            file.consume(len);
        }
        if hex(digest.finish()).eq_ignore_ascii_case(sha256) {
            return Ok(());
        }
        drop(file);
        fs::remove_file(self.partial).map_err(&io)?;
        let problem = format!(
            "cannot be fetched: the download of {} is damaged, since its SHA-256 is not the hub's\n  \
             run the command again, which starts it afresh",
            self.file
        );
        Err(Error::model(self.name, problem))
    }

    /// Writes what one connection delivers, and gives the file's new length.
    fn append(&self, out: &mut File, have: u64, bar: &ProgressBar) -> Result<u64> {
        let io = Error::io(self.partial);
        let (mut body, mut at) = self.client.read(self.name, self.remote, have)?;
        out.set_len(at).and_then(|()| out.seek(SeekFrom::Start(at))).map_err(&io)?;
        let mut buffer = vec![0; 1 << 18];
        // A broken connection is an early end, which the caller sees in the length.
        while let Ok(len @ 1..) = body.read(&mut buffer) {
            at += len as u64;
            if at > self.remote.len {
                out.set_len(0).map_err(&io)?;
                let problem = format!("cannot be fetched: {} is longer than the hub says", self.file);
                return Err(Error::model(self.name, problem));
            }
            out.write_all(&buffer[..len]).map_err(&io)?;
            bar.set_position(at);
        }
        Ok(at)
    }
}

pub(super) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

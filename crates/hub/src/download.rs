//! One file's bytes from the hub, over as many connections as it takes.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use portfire_formats::gguf::Part;

use crate::client::{Client, Remote};
use crate::{Error, Progress, Result, Retry, retry};

/// A GGUF header is mostly its vocabulary: from a few KiB to 16 MiB.
const FIRST_GUESS_AT_HEADER: u64 = 64 << 10;

/// Makes `blob` the file, going on from wherever an earlier run stopped.
pub fn to_file(client: &Client, remote: &Remote, blob: &Path, progress: &dyn Fn(Progress)) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let io = Error::io(&partial);
    // Not for appending: Windows cannot shorten such a file.
    let mut out = File::options().create(true).write(true).truncate(false).open(&partial).map_err(&io)?;
    if out.metadata().map_err(&io)?.len() > remote.len {
        out.set_len(0).map_err(&io)?;
    }
    let mut done = out.seek(SeekFrom::End(0)).map_err(&io)?;
    let report = |done| progress(Progress { file: remote.file, done, size: remote.len });
    report(done);
    let transferred = transfer(client, remote, done..remote.len, |bytes| {
        out.write_all(bytes).map_err(&io)?;
        done += bytes.len() as u64;
        report(done);
        Ok(())
    });
    if done < remote.len {
        return transferred;
    }
    out.sync_all().map_err(&io)?;
    drop(out);
    if let Err(fault) = transferred.and_then(|()| verify(remote, &partial)) {
        fs::remove_file(&partial).map_err(&io)?;
        return Err(fault);
    }
    fs::rename(&partial, blob).map_err(Error::io(blob))
}

/// A power cut can leave zeros in what an earlier run wrote, and such weights would still load.
fn verify(remote: &Remote, partial: &Path) -> Result<()> {
    match &remote.digest {
        Some(digest) if !digest.matches(partial).map_err(Error::io(partial))? => {
            let problem = format!(
                "cannot be fetched: the download of {} is damaged, since its {} is not the hub's\n  \
                 run the command again, which starts it afresh",
                remote.file,
                digest.name()
            );
            Err(Error::fetch(remote.model, problem))
        }
        _ => Ok(()),
    }
}

/// Reads no more than twice the header, past the first guess. Nothing is kept, since no hash covers a part.
pub fn gguf_header(client: &Client, remote: &Remote) -> Result<Part> {
    let (name, mut start) = (format!("{}:{}", remote.model, remote.file), Vec::new());
    loop {
        let have = start.len() as u64;
        transfer(client, remote, have..remote.len.min(FIRST_GUESS_AT_HEADER.max(2 * have)), |bytes| {
            start.extend_from_slice(bytes);
            Ok(())
        })?;
        if let Some(part) = Part::from_start(Path::new(&name), &start, remote.len as usize)? {
            return Ok(part);
        }
    }
}

/// Hands `keep` the bytes of `range`, in order.
fn transfer(
    client: &Client,
    remote: &Remote,
    mut range: Range<u64>,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let Remote { model, file, len, .. } = *remote;
    let mut buffer = vec![0; 1 << 18];
    // Any headway counts as a success, so that only failures in a row end a long download.
    let mut make_headway = |range: &mut Range<u64>| {
        let (mut body, from) = (client.read(remote, range.clone())?, range.start);
        while let Ok(count @ 1..) = body.read(&mut buffer) {
            let wanted = (range.end - range.start).min(count as u64);
            keep(&buffer[..wanted as usize])?;
            range.start += wanted;
            match wanted < count as u64 {
                true if range.end < len => break,
                true => {
                    return Err(Error::fetch(
                        model,
                        format!("cannot be fetched: {file} is longer than the hub says"),
                    ));
                }
                false => {}
            }
        }
        if range.start > from {
            return Ok(());
        }
        let problem = format!(
            "cannot be fetched: the download of {file} was truncated at byte {from} of {len}\n  \
             check the network and run the command again, which goes on from there"
        );
        Err(Error::fetch(model, problem).retry(Retry::SOON))
    };
    while !range.is_empty() {
        retry::run(&client.sleep, || make_headway(&mut range))?;
    }
    Ok(())
}

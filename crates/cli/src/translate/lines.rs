//! Lines of a file or of standard input, as many as have come.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const MAX_LINE_BYTES: usize = 1 << 20;
/// Lines and bytes that are sorted and run together.
const CHUNK: (usize, usize) = (2048, 1 << 20);
/// Someone who types, or a program that waits for each answer, gets it after this pause.
const PAUSE: Duration = Duration::from_millis(1);
/// The lines of one read are handed over together, since waking a thread for each costs more than translating it.
const READ_BYTES: usize = 64 << 10;

/// They are read on a thread of their own, at most three reads ahead.
pub struct Lines {
    pub name: String,
    /// Of a file.
    pub bytes: Option<u64>,
    reads: Receiver<VecDeque<Result<String>>>,
    ready: RefCell<VecDeque<Result<String>>>,
}

impl Lines {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, bytes, source): (_, _, Box<dyn Read + Send>) = if path == "-" {
            ("standard input".to_owned(), None, Box::new(io::stdin()))
        } else {
            let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            let bytes = Some(file.metadata()?).filter(|own| own.is_file()).map(|own| own.len());
            (path.display().to_string(), bytes, Box::new(file))
        };
        let ((sender, reads), own_name) = (sync_channel(1), name.clone());
        let (mut source, mut lines) = (BufReader::with_capacity(READ_BYTES, source), VecDeque::new());
        let mut read = move |number| {
            let line = read_line(&mut source, number).with_context(|| format!("line {number} of {own_name}"));
            lines.push_back(line.transpose()?);
            if !source.buffer().contains(&b'\n') {
                sender.send(std::mem::take(&mut lines)).ok()?;
            }
            Some(())
        };
        std::thread::Builder::new().spawn(move || (1..).try_for_each(&mut read))?;
        Ok(Self { name, bytes, reads, ready: RefCell::default() })
    }

    /// Waits for it.
    pub fn next_line(&self) -> Option<Result<String>> {
        self.line_within(Duration::MAX)
    }

    fn line_within(&self, pause: Duration) -> Option<Result<String>> {
        let mut ready = self.ready.borrow_mut();
        if ready.is_empty() {
            *ready = self.reads.recv_timeout(pause).ok()?;
        }
        ready.pop_front()
    }

    /// Empty at the end. An error comes with the lines before it.
    pub fn next_chunk(&self) -> (Vec<String>, Result<()>) {
        let (mut chunk, mut bytes, mut next) = (Vec::new(), 0, self.next_line());
        while let Some(line) = next {
            match line {
                Ok(line) => {
                    bytes += line.len();
                    chunk.push(line);
                }
                Err(error) => return (chunk, Err(error)),
            }
            // A file's chunks do not depend on timing, and so neither does the rounding of its results.
            let pause = if self.bytes.is_some() { Duration::MAX } else { PAUSE };
            next = (chunk.len() < CHUNK.0 && bytes < CHUNK.1).then(|| self.line_within(pause)).flatten();
        }
        (chunk, Ok(()))
    }
}

fn read_line(source: &mut impl BufRead, number: usize) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    source.take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes)?;
    ensure!(bytes.len() <= MAX_LINE_BYTES, "it is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
    let line = String::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    let line = if number == 1 { line.trim_start_matches('\u{feff}') } else { &line };
    Ok((!line.is_empty()).then(|| line.trim_end_matches(['\r', '\n']).into()))
}

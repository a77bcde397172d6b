//! A recording's bytes, from a file, memory or a pipe.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::path::PathBuf;

use symphonia::core::io::MediaSource;

/// Of a pipe's bytes that are kept in order to be read again.
const MAX_HEADER_BYTES: u64 = 64 << 20;

pub enum Input {
    Path(PathBuf),
    Memory(Box<dyn MediaSource>),
    Stream(Box<dyn Read + Send + Sync>),
}

impl Input {
    pub fn open(self) -> io::Result<Box<dyn MediaSource>> {
        match self {
            Self::Path(path) => {
                let file = File::open(path)?;
                let metadata = file.metadata()?;
                Ok(if metadata.is_file() && metadata.len() > 0 { Box::new(file) } else { pipe(file, None) })
            }
            Self::Memory(source) => Ok(source),
            Self::Stream(stream) => Ok(pipe(stream, None)),
        }
    }
}

/// A source that cannot seek, though its length may be known.
pub fn pipe(bytes: impl Read + Send + Sync + 'static, length: Option<u64>) -> Box<dyn MediaSource> {
    Box::new(Pipe { bytes, length })
}

/// Lets `read` see the start of `source`, and gives that back whole.
pub fn preview<T>(
    mut source: Box<dyn MediaSource>,
    read: impl FnOnce(&mut dyn Read) -> T,
) -> io::Result<(T, Box<dyn MediaSource>)> {
    if source.is_seekable() {
        let seen = read(&mut io::BufReader::new(&mut source));
        source.rewind()?;
        return Ok((seen, source));
    }
    let mut recorder = Recorder { source: source.by_ref().take(MAX_HEADER_BYTES), bytes: Vec::new() };
    let (seen, header) = (read(&mut recorder), recorder.bytes);
    Ok((seen, pipe(Cursor::new(header).chain(source), None)))
}

/// A pipe is copied to a temporary file.
pub fn seekable(mut source: Box<dyn MediaSource>) -> io::Result<Box<dyn MediaSource>> {
    if source.is_seekable() {
        return Ok(source);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut source, &mut copy)?;
    copy.rewind()?;
    Ok(Box::new(copy))
}

pub fn read_array<const N: usize>(bytes: &mut (impl Read + ?Sized)) -> io::Result<[u8; N]> {
    let mut array = [0; N];
    bytes.read_exact(&mut array)?;
    Ok(array)
}

pub fn read_up_to(bytes: &mut (impl Read + ?Sized), count: u64) -> io::Result<Vec<u8>> {
    let mut taken = Vec::new();
    bytes.take(count).read_to_end(&mut taken)?;
    Ok(taken)
}

pub fn skip(bytes: &mut (impl Read + ?Sized), count: u64) -> io::Result<()> {
    io::copy(&mut bytes.take(count), &mut io::sink()).map(drop)
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

struct Recorder<R> {
    source: R,
    bytes: Vec<u8>,
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|&count| self.bytes.extend(&buffer[..count]))
    }
}

struct Pipe<R> {
    bytes: R,
    length: Option<u64>,
}

impl<R: Read> Read for Pipe<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.read(buffer)
    }
}

impl<R> Seek for Pipe<R> {
    fn seek(&mut self, _: SeekFrom) -> io::Result<u64> {
        Err(ErrorKind::NotSeekable.into())
    }
}

impl<R: Read + Send + Sync> MediaSource for Pipe<R> {
    fn is_seekable(&self) -> bool {
        false
    }

    fn byte_len(&self) -> Option<u64> {
        self.length
    }
}

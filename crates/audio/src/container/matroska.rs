//! What Symphonia does not tell of Matroska and WebM (RFC 9559): whether a length was written, and that a
//! track with no `FlagDefault` is a default one.

use std::io::{self, ErrorKind, Read};

use symphonia::core::io::MediaSource;

use super::Layout;
use crate::input::{big_endian, pipe, preview, read_array, read_up_to, skip};

pub const MAGIC: [u8; 4] = [0x1a, 0x45, 0xdf, 0xa3];
const SEGMENT: u64 = 0x1853_8067;
const TRACKS: u64 = 0x1654_ae6b;
const TRACK_ENTRY: u64 = 0xae;
const TRACK_NUMBER: u64 = 0xd7;
const TRACK_TYPE: u64 = 0x83;
const FLAG_DEFAULT: u64 = 0x88;
const AUDIO: u64 = 2;

#[derive(Default)]
struct Header {
    /// Where the segment ends. A browser's recorder and a pipe's writer do not say.
    end: Option<u64>,
    default_track: Option<u32>,
}

pub fn open(source: Box<dyn MediaSource>) -> io::Result<(Layout, Box<dyn MediaSource>)> {
    let mut header = Header::default();
    // Symphonia reads the same bytes next, and says what is wrong with them.
    let (_, source) = preview(source, |bytes| read_header(bytes, &mut header))?;
    if header.end.zip(source.byte_len()).is_some_and(|(end, length)| end > length) {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let layout =
        Layout { track: header.default_track, is_open_ended: header.end.is_none(), ..Layout::default() };
    Ok((layout, if source.is_seekable() { source } else { pipe(source, header.end) }))
}

fn read_header(bytes: &mut dyn Read, header: &mut Header) -> io::Result<()> {
    let mut bytes = bytes.take(u64::MAX);
    loop {
        match read_element(&mut bytes)? {
            (SEGMENT, size) => header.end = size.map(|size| u64::MAX - bytes.limit() + size),
            (TRACKS, Some(size)) => {
                let mut tracks = bytes.take(size);
                while header.default_track.is_none() {
                    let (id, size) = read_element(&mut tracks)?;
                    let mut body = tracks.by_ref().take(size.ok_or(ErrorKind::InvalidData)?);
                    match id {
                        TRACK_ENTRY => header.default_track = number_if_default_audio(&mut body)?,
                        _ => skip(&mut body, u64::MAX)?,
                    }
                }
                return Ok(());
            }
            (_, size) => skip(&mut bytes, size.ok_or(ErrorKind::InvalidData)?)?,
        }
    }
}

fn number_if_default_audio(entry: &mut io::Take<impl Read>) -> io::Result<Option<u32>> {
    let (mut number, mut kind, mut is_default) = (0, 0, 1);
    while entry.limit() > 0 {
        let (id, size) = read_element(entry)?;
        let size = size.ok_or(ErrorKind::InvalidData)?;
        match (id, size) {
            (TRACK_NUMBER, 1..=8) => number = big_endian(&read_up_to(entry, size)?),
            (TRACK_TYPE, 1..=8) => kind = big_endian(&read_up_to(entry, size)?),
            (FLAG_DEFAULT, 1..=8) => is_default = big_endian(&read_up_to(entry, size)?),
            _ => skip(entry, size)?,
        }
    }
    Ok(u32::try_from(number).ok().filter(|_| kind == AUDIO && is_default == 1))
}

/// An element's ID, and its size unless that is unknown.
fn read_element(bytes: &mut impl Read) -> io::Result<(u64, Option<u64>)> {
    let (id, size) = (read_number(bytes)?, read_number(bytes)?);
    let all_ones = (1 << size.ilog2()) - 1;
    Ok((id, Some(size & all_ones).filter(|&size| size != all_ones)))
}

/// A number of variable length, with the leading bit that marks that length.
fn read_number(bytes: &mut impl Read) -> io::Result<u64> {
    let [first] = read_array(bytes)?;
    if first == 0 {
        return Err(ErrorKind::InvalidData.into());
    }
    (0..first.leading_zeros())
        .try_fold(first.into(), |number: u64, _| Ok(number << 8 | big_endian(&read_array::<1>(bytes)?)))
}

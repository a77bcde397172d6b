//! What Symphonia does not tell of Ogg (RFC 3533): whether a stream whose last page is not marked as such was
//! cut short. Recorders of voice notes and of live streams just stop after a page.

use std::io;

use symphonia::core::io::{MediaSourceStream, SeekBuffered};

use crate::input::read_up_to;

/// Up to and including the count of a page's segments. Their lengths come next.
const HEADER: usize = 27;
/// Symphonia keeps that much for reading again.
const MAX_PAGE: usize = HEADER + 255 + 255 * 255;

/// Of bytes that have been read to their end.
pub fn ends_with_a_whole_page(mut bytes: MediaSourceStream) -> io::Result<bool> {
    bytes.seek_buffered_rev(MAX_PAGE);
    let tail = read_up_to(&mut bytes, MAX_PAGE as u64)?;
    Ok((0..tail.len()).any(|start| page_length(&tail[start..]) == Some(tail.len() - start)))
}

fn page_length(bytes: &[u8]) -> Option<usize> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>().filter(|_| bytes.starts_with(b"OggS"))?;
    let segments = rest.get(..header[HEADER - 1].into())?;
    Some(HEADER + segments.iter().map(|&length| 1 + usize::from(length)).sum::<usize>())
}

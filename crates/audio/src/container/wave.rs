//! WAV and RF64, whose data may be longer than 32 bits can say. Symphonia is handed the data alone, under a
//! header that leaves its length open.

use std::io::{self, Cursor, Read};

use symphonia::core::io::MediaSource;

use super::Layout;
use crate::error::{Problem, unreadable};
use crate::input::{pipe, read_array, read_up_to, skip};

const UNKNOWN: u32 = u32::MAX;
/// More than any codec's `fmt` chunk has, and even.
const MAX_FORMAT_BYTES: u64 = 1 << 16;

pub fn open(mut source: Box<dyn MediaSource>) -> Result<(Layout, Box<dyn MediaSource>), Problem> {
    let (format, length) = read_header(&mut source).map_err(unreadable)?;
    let block = format.get(12..14).ok_or("is damaged: no format comes before its data")?;
    let block = u16::from_le_bytes([block[0], block[1]]);
    let [unknown, size] = [UNKNOWN, format.len() as u32].map(u32::to_le_bytes);
    let header = [b"RIFF", &unknown[..], b"WAVEfmt ", &size, &format, b"data", &unknown].concat();
    let layout = Layout {
        blocks: length.and_then(|length| length.checked_div(block.into())),
        is_open_ended: true,
        ..Layout::default()
    };
    Ok((layout, pipe(Cursor::new(header).chain(source.take(length.unwrap_or(u64::MAX))), None)))
}

/// The `fmt` chunk, and the length of the data that comes next, if its writer knew that.
fn read_header(bytes: &mut impl Read) -> io::Result<(Vec<u8>, Option<u64>)> {
    read_array::<12>(bytes)?;
    let (mut format, mut long_length) = (Vec::new(), None);
    loop {
        let (kind, size) = (read_array(bytes)?, u32::from_le_bytes(read_array(bytes)?));
        let mut body = bytes.take(u64::from(size).next_multiple_of(2));
        match &kind {
            b"fmt " => format = read_up_to(&mut body, MAX_FORMAT_BYTES)?,
            b"ds64" => {
                read_array::<8>(&mut body)?;
                long_length = Some(u64::from_le_bytes(read_array(&mut body)?));
            }
            // A writer that cannot go back to the header leaves `ds64` empty, or claims about 2 GiB, or 4.
            b"data" => {
                let length = match size {
                    UNKNOWN => long_length.filter(|length| (1..u64::MAX).contains(length)),
                    0x7fff_0000..=0x8000_0000 => None,
                    _ => Some(size.into()),
                };
                return Ok((format, length));
            }
            _ => {}
        }
        skip(&mut body, u64::MAX)?;
    }
}

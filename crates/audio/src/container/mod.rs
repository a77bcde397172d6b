//! From a file's bytes to the packets of its default audio track, with their times.

mod frames;
mod matroska;
mod mp4;
mod ogg;
mod track;
mod wave;

use std::collections::VecDeque;

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;
use symphonia::core::units::{Duration, Timestamp};

use crate::error::{CONVERT, Problem, describe, unreadable};
use crate::input::{preview, read_up_to};
use crate::timeline::Edit;
use frames::{Frames, Kind};
use track::TrackReader;

pub enum Item {
    /// The first stream begins, or one that was joined on. Its times count from the end of the one before.
    Stream(AudioCodecParameters, Vec<Edit>),
    Packet(Timed),
    /// A packet of another track was read.
    Nothing,
    End,
}

pub struct Timed {
    pub packet: Packet,
    /// In seconds. `None` where the container keeps no time, and each packet follows the last.
    pub start: Option<f64>,
    pub seconds: f64,
}

/// What we read of a header ourselves.
#[derive(Default)]
struct Layout {
    track: Option<u32>,
    /// Seconds in a unit of the track's timestamps.
    tick: Option<f64>,
    edits: Option<Vec<Edit>>,
    /// The numbers of the packets that begin a fragment, and their times.
    fragments: VecDeque<(u64, f64)>,
    /// The length of a WAV's data.
    blocks: Option<u64>,
    /// Whether the end of the bytes is the only sign of the end.
    is_open_ended: bool,
}

pub struct Container {
    reader: Reader,
    /// What the header says of the track's length, where that can be believed, and how much has been read.
    claimed: Option<f64>,
    elapsed: f64,
}

enum Reader {
    Track(Box<TrackReader>),
    Frames(Box<FrameReader>),
}

struct FrameReader {
    frames: Frames,
    kind: Option<Kind>,
    /// What an encoder put before the first file's sound.
    delay: f64,
    /// The first packet of a stream, which waits until that has been announced.
    held: Option<Timed>,
}

impl Container {
    pub fn open(source: Box<dyn MediaSource>) -> Result<Self, Problem> {
        let (layout, source) = read_layout(source)?;
        let source = MediaSourceStream::new(source, Default::default());
        let probe = symphonia::default::get_probe();
        let format = probe.probe(&Hint::new(), source, Default::default(), Default::default());
        let format = format.map_err(|error| match error {
            Error::Unsupported(what) => {
                format!(
                    "is not audio, or not in a format that Portfire reads ({what})\n  if it plays, {CONVERT}"
                )
            }
            error => describe(error),
        })?;
        let is_bare = matches!(format.format_info().short_name, "mp1" | "mp2" | "mp3" | "aac");
        let reader = TrackReader::new(format, layout)?;
        let (claimed, delay) = (reader.claimed(), reader.encoder_delay());
        if !is_bare {
            return Ok(Self { reader: Reader::Track(Box::new(reader)), claimed, elapsed: 0.0 });
        }
        let frames = Frames::new(reader.into_bytes());
        let reader = FrameReader { frames, kind: None, delay: delay.unwrap_or(0.0), held: None };
        // Without an encoder's own header, the length is a guess from the first frames.
        Ok(Self { reader: Reader::Frames(Box::new(reader)), claimed: delay.and(claimed), elapsed: 0.0 })
    }

    /// How long the file says that it plays.
    pub fn seconds(&self) -> Option<f64> {
        if let Reader::Track(reader) = &self.reader {
            reader.seconds().or(self.claimed)
        } else {
            self.claimed
        }
    }

    pub fn next(&mut self) -> Result<Item, Problem> {
        let item = match &mut self.reader {
            Reader::Track(reader) => reader.next()?,
            Reader::Frames(reader) => reader.next()?,
        };
        if let Item::Packet(timed) = &item {
            self.elapsed += timed.seconds;
        }
        Ok(item)
    }

    /// After [`Item::End`].
    pub fn check_end(self) -> Result<(), Problem> {
        // Codecs pad their ends a little.
        if let Some(claimed) = self.claimed.filter(|claimed| self.elapsed < claimed - 0.25) {
            return Err(format!("is truncated: it has {:.1} s of {claimed:.1}", self.elapsed));
        }
        if let Reader::Track(reader) = self.reader { reader.check_end() } else { Ok(()) }
    }
}

impl FrameReader {
    fn next(&mut self) -> Result<Item, Problem> {
        if let Some(timed) = self.held.take() {
            return Ok(Item::Packet(timed));
        }
        let Some((kind, bytes)) = self.frames.next().map_err(unreadable)? else { return Ok(Item::End) };
        let packet = Packet::new(0, Timestamp::ZERO, Duration::ZERO, bytes);
        let timed = Timed { packet, start: None, seconds: kind.seconds() };
        if self.kind.replace(kind) == Some(kind) {
            return Ok(Item::Packet(timed));
        }
        self.held = Some(timed);
        let edit = Edit { from: std::mem::take(&mut self.delay), ..Edit::whole(0.0) };
        Ok(Item::Stream(kind.parameters(), vec![edit]))
    }
}

fn read_layout(source: Box<dyn MediaSource>) -> Result<(Layout, Box<dyn MediaSource>), Problem> {
    let (head, source) = preview(source, |bytes| read_up_to(bytes, 1024)).map_err(unreadable)?;
    let head = head.map_err(unreadable)?;
    if head.is_empty() {
        return Err("is empty".into());
    }
    if let Some(name) = unread_container(&head) {
        return Err(format!("is {name}, which Portfire does not read\n  {CONVERT}"));
    }
    match head.as_chunks::<4>().0 {
        [magic, _, kind, ..] if matches!(magic, b"RIFF" | b"RF64" | b"BW64") && kind == b"WAVE" => {
            wave::open(source)
        }
        [_, mp4::MAGIC, ..] => mp4::open(source),
        [matroska::MAGIC, ..] => matroska::open(source).map_err(unreadable),
        _ => Ok((Layout::default(), source)),
    }
}

/// Symphonia would find some of the MP3 or AAC frames in these, and take them for the whole sound.
fn unread_container(head: &[u8]) -> Option<&'static str> {
    let has_packets =
        |first: usize, length: usize| (0..5).all(|packet| head.get(first + packet * length) == Some(&0x47));
    match head {
        [b'R', b'I', b'F', b'F', _, _, _, _, b'A', b'V', b'I', b' ', ..] => Some("an AVI file"),
        [b'F', b'L', b'V', 1, ..] => Some("an FLV file"),
        [0x30, 0x26, 0xb2, 0x75, ..] => Some("a Windows Media file"),
        [0, 0, 1, 0xba, ..] => Some("an MPEG program stream"),
        _ if has_packets(0, 188) || has_packets(4, 192) => Some("an MPEG transport stream"),
        _ => None,
    }
}

//! MP3 and AAC as bare frames. Such files are joined with `cat`, so the rate, the channels and the layer may
//! change at any frame, with tags and pictures between. Symphonia expects them all to be as the first.

use std::io::{self, Read};

use symphonia::core::audio::{Channels, layouts};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3};
use symphonia::core::codecs::audio::{AudioCodecId, AudioCodecParameters};
use symphonia::core::io::MediaSourceStream;

/// Enough for any header.
const HEADER: usize = 7;
/// For indices 1 to 14: layers I to III of MPEG-1, then layer I and the other two of MPEG-2.
const KILOBITS: [[usize; 14]; 5] = [
    [32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448],
    [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
    [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
    [32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256],
    [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
];
const AAC_RATES: [usize; 13] =
    [96_000, 88_200, 64_000, 48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 12_000, 11_025, 8000, 7350];

/// What one decoder can take.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind {
    codec: AudioCodecId,
    rate: usize,
    channels: u8,
    /// In a frame.
    samples: usize,
}

struct Header {
    kind: Kind,
    /// The frame's bytes, and those of them that the decoder is not to see.
    length: usize,
    hidden: usize,
}

pub struct Frames {
    source: MediaSourceStream<'static>,
    buffer: Vec<u8>,
    /// Where the unread bytes begin.
    at: usize,
    /// That of the frame which ends there.
    last: Option<Kind>,
}

impl Frames {
    pub fn new(source: MediaSourceStream<'static>) -> Self {
        Self { source, buffer: Vec::new(), at: 0, last: None }
    }

    pub fn next(&mut self) -> io::Result<Option<(Kind, Box<[u8]>)>> {
        while self.peek(HEADER)?.len() == HEADER {
            let last = self.last.take();
            if let Some(Header { kind, length, hidden }) = Header::parse(self.peek(HEADER)?)
                && let Some((frame, next)) = self.peek(length + HEADER)?.split_at_checked(length)
                // Tags hold bytes that look like a header, but not a second one at just the right place.
                && (last == Some(kind) || Header::parse(next).is_some_and(|next| next.kind == kind))
            {
                let packet = frame[hidden..].into();
                (self.at, self.last) = (self.at + length, Some(kind));
                return Ok(Some((kind, packet)));
            }
            self.at += 1;
        }
        Ok(None)
    }

    /// The next `count` bytes, or all that are left.
    fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        if self.buffer.len() < self.at + count {
            self.buffer.drain(..std::mem::take(&mut self.at));
            self.source.by_ref().take(count.max(1024) as u64).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[self.at..self.buffer.len().min(self.at + count)])
    }
}

impl Kind {
    pub fn seconds(self) -> f64 {
        self.samples as f64 / self.rate as f64
    }

    pub fn parameters(self) -> AudioCodecParameters {
        let channels = match self.channels {
            1 => layouts::CHANNEL_LAYOUT_MONO,
            2 => layouts::CHANNEL_LAYOUT_STEREO,
            // The decoder refuses them.
            _ => Channels::Discrete(3),
        };
        let mut parameters = AudioCodecParameters::new();
        parameters.for_codec(self.codec).with_sample_rate(self.rate as u32).with_channels(channels);
        parameters
    }
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        match *bytes.first_chunk::<HEADER>()? {
            [0xff, second, third, fourth, fifth, sixth, _] if second & 0xf6 == 0xf0 => {
                let rate = *AAC_RATES.get(usize::from(third >> 2 & 15))?;
                let kind = Kind {
                    codec: CODEC_ID_AAC,
                    rate,
                    channels: (third & 1) << 2 | fourth >> 6,
                    samples: 1024,
                };
                let length =
                    usize::from(fourth & 3) << 11 | usize::from(fifth) << 3 | usize::from(sixth >> 5);
                // A checksum may follow the header.
                let hidden = if second & 1 == 1 { HEADER } else { HEADER + 2 };
                (length > hidden).then_some(Self { kind, length, hidden })
            }
            [0xff, second @ 0xe0..=0xff, third, fourth, ..] => Self::of_mpeg(second, third, fourth),
            _ => None,
        }
    }

    fn of_mpeg(second: u8, third: u8, fourth: u8) -> Option<Self> {
        // MPEG-2.5, nothing, MPEG-2 and MPEG-1.
        let divisor = [Some(4), None, Some(2), Some(1)][usize::from(second >> 3 & 3)]?;
        let rate = [44_100, 48_000, 32_000].get(usize::from(third >> 2 & 3))? / divisor;
        let (codec, samples, row) = match (second >> 1 & 3, divisor) {
            (3, 1) => (CODEC_ID_MP1, 384, 0),
            (2, 1) => (CODEC_ID_MP2, 1152, 1),
            (1, 1) => (CODEC_ID_MP3, 1152, 2),
            (3, _) => (CODEC_ID_MP1, 384, 3),
            (2, _) => (CODEC_ID_MP2, 1152, 4),
            (1, _) => (CODEC_ID_MP3, 576, 4),
            _ => return None,
        };
        let bytes_a_second = 125 * KILOBITS[row].get(usize::from(third >> 4).checked_sub(1)?)?;
        let slot = if codec == CODEC_ID_MP1 { 4 } else { 1 };
        let length = (bytes_a_second * samples / rate / slot + usize::from(third >> 1 & 1)) * slot;
        let channels = if fourth >> 6 == 3 { 1 } else { 2 };
        Some(Self { kind: Kind { codec, rate, channels, samples }, length, hidden: 0 })
    }
}

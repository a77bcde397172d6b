//! Opus packets, as one channel. The header is that of RFC 7845.

use opus_pure::{ChannelLayout, MAX_PACKET_SAMPLES, OpusMSDecoder};

use crate::error::{Problem, lacking};

pub const RATE: usize = 48_000;
/// The mapping family whose layouts are Vorbis's.
const SURROUND: u8 = 1;

pub struct Opus {
    decoder: OpusMSDecoder,
    /// Each decoded channel's share in the mix.
    weights: Vec<f32>,
    frames: Vec<f32>,
}

impl Opus {
    pub fn new(header: &[u8]) -> Result<Self, Problem> {
        let damaged = || Problem::from("is damaged: its Opus header is incomplete");
        let Some(&[version, channels @ 1..=255, _, _, _, _, _, _, first, second, family, ref table @ ..]) =
            header.strip_prefix(b"OpusHead")
        else {
            return Err(damaged());
        };
        // MP4's form of the header has version 0, and is big-endian. The unit is a 256th of a decibel.
        let gain = i16::from_le_bytes(if version == 0 { [second, first] } else { [first, second] });
        let gain = 10f32.powf(f32::from(gain) / (20.0 * 256.0));
        let (streams, coupled, mapping) = match (family, table) {
            (0, _) => (1, channels - 1, &[0, 1][..]),
            (_, [streams, coupled, mapping @ ..]) => (*streams, *coupled, mapping),
            _ => return Err(damaged()),
        };
        let mapping = mapping.get(..channels.into()).ok_or_else(damaged)?;

        // The decoder knows only the usual layouts, but any stream can be decoded as one channel or as two.
        // So a layout with as many streams will do.
        let layouts = (1..=8).filter_map(|channels| ChannelLayout::surround(channels, SURROUND).ok());
        let layout = layouts
            .filter(|layout| layout.nb_streams == usize::from(streams))
            .min_by_key(|layout| layout.nb_coupled_streams.abs_diff(coupled.into()))
            .ok_or_else(|| lacking(&format!("Opus in {streams} streams")))?;
        let weight = |&index: &u8| {
            let stream = stream_of(index, layout.nb_coupled_streams);
            let uses = mapping.iter().filter(|&&index| stream_of(index, coupled.into()) == stream).count();
            let copies = if stream < layout.nb_coupled_streams { 2.0 } else { 1.0 };
            gain * uses as f32 / copies / f32::from(channels)
        };
        Ok(Self {
            decoder: OpusMSDecoder::new(RATE as i32, layout.nb_channels, SURROUND)
                .map_err(|error| format!("is damaged: {error}"))?,
            weights: layout.mapping.iter().map(weight).collect(),
            frames: vec![0.0; MAX_PACKET_SAMPLES * layout.nb_channels],
        })
    }

    pub fn decode(&mut self, packet: &[u8]) -> opus_pure::Result<Vec<f32>> {
        let count = opus_pure::packet::samples_48k(packet)?;
        let count = self.decoder.decode(packet, count, &mut self.frames)?;
        let mix =
            |frame: &[f32]| frame.iter().zip(&self.weights).map(|(sample, weight)| sample * weight).sum();
        Ok(self.frames.chunks(self.weights.len()).take(count).map(mix).collect())
    }
}

/// The streams that carry two channels come first.
fn stream_of(index: u8, coupled: usize) -> usize {
    let index = usize::from(index);
    if index < 2 * coupled { index / 2 } else { index - coupled }
}

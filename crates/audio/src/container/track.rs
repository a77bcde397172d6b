//! One track of what Symphonia reads. As in a player, time begins with the earliest of the file's tracks.

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::TimeBase;

use super::{Item, Layout, Timed, ogg};
use crate::error::{Problem, TRUNCATED, describe, is_end, lacking, unreadable};
use crate::timeline::Edit;

#[derive(Clone, Copy, PartialEq)]
enum Timing {
    /// Each packet follows the last.
    None,
    Matroska,
    Mp4,
    Ogg,
}

pub struct TrackReader {
    format: Box<dyn FormatReader>,
    layout: Layout,
    timing: Timing,
    track: Track,
    parameters: AudioCodecParameters,
    is_announced: bool,
    /// Whether the bytes ended where Symphonia expected more.
    has_run_out: bool,
    /// Of the track's own, so far.
    packets: u64,
    /// The earliest time of any packet up to the track's first.
    earliest: f64,
    /// What is to be added to a timestamp.
    shift: f64,
}

impl TrackReader {
    pub fn new(format: Box<dyn FormatReader>, layout: Layout) -> Result<Self, Problem> {
        let timing = match format.format_info().short_name {
            "matroska" => Timing::Matroska,
            "isomp4" => Timing::Mp4,
            "ogg" => Timing::Ogg,
            _ => Timing::None,
        };
        let (track, parameters) = choose(&*format, layout.track)?;
        // Symphonia gives no packets of an Ogg file's video, which is taken to begin at 0.
        let has_unseen = timing == Timing::Ogg
            && format.tracks().iter().any(|track| track.track_type() != Some(TrackType::Audio));
        let earliest = if has_unseen { 0.0 } else { f64::INFINITY };
        Ok(Self {
            format,
            layout,
            timing,
            track,
            parameters,
            is_announced: false,
            has_run_out: false,
            packets: 0,
            earliest,
            shift: 0.0,
        })
    }

    pub fn into_bytes(self) -> MediaSourceStream<'static> {
        self.format.into_inner()
    }

    /// The seconds of sound that the header promises. Ogg has the time of the end in its place.
    pub fn claimed(&self) -> Option<f64> {
        let in_blocks = |blocks: u64| blocks.saturating_mul(self.parameters.frames_per_block.unwrap_or(1));
        let frames = self.layout.blocks.map(in_blocks).or(self.track.num_frames);
        self.in_seconds(frames.filter(|_| self.timing != Timing::Ogg)?)
    }

    pub fn encoder_delay(&self) -> Option<f64> {
        self.in_seconds(self.track.delay?.into())
    }

    /// When the file ends, by its timestamps.
    pub fn seconds(&self) -> Option<f64> {
        let media = self.format.media_info();
        match self.timing {
            Timing::None => None,
            Timing::Matroska => Some(media.duration?.get() as f64 * tick(media.time_base?) + self.shift),
            Timing::Mp4 => self.layout.edits.as_ref()?.last().map(Edit::end).filter(|end| end.is_finite()),
            Timing::Ogg => Some(self.in_seconds(self.track.num_frames?)? + self.shift),
        }
    }

    pub fn next(&mut self) -> Result<Item, Problem> {
        if !std::mem::replace(&mut self.is_announced, true) {
            let edits = self.layout.edits.clone().unwrap_or_else(|| vec![Edit::whole(0.0)]);
            return Ok(Item::Stream(self.parameters.clone(), edits));
        }
        match self.format.next_packet() {
            Ok(Some(packet)) => Ok(self.time(packet)),
            Ok(None) => Ok(Item::End),
            Err(error) if is_end(&error) => {
                self.has_run_out = true;
                Ok(Item::End)
            }
            // Ogg streams may follow one another.
            Err(Error::ResetRequired) => {
                (self.track, self.parameters) = choose(&*self.format, None)?;
                (self.is_announced, self.packets, self.earliest) = (false, 0, f64::INFINITY);
                Ok(Item::Nothing)
            }
            Err(error) => Err(describe(error)),
        }
    }

    pub fn check_end(self) -> Result<(), Problem> {
        let is_whole = match self.timing {
            _ if !self.has_run_out => true,
            Timing::Ogg => ogg::ends_with_a_whole_page(self.into_bytes()).map_err(unreadable)?,
            _ => self.layout.is_open_ended,
        };
        if is_whole { Ok(()) } else { Err(TRUNCATED.into()) }
    }

    fn time(&mut self, packet: Packet) -> Item {
        if self.packets == 0 {
            let track = self.format.tracks().iter().find(|track| track.id == packet.track_id);
            let time =
                track.and_then(|track| track.time_base).map(|base| packet.pts.get() as f64 * tick(base));
            self.earliest = self.earliest.min(time.unwrap_or(f64::INFINITY));
        }
        if packet.track_id != self.track.id {
            return Item::Nothing;
        }
        let tick = self.layout.tick.or(self.track.time_base.map(tick)).unwrap_or(0.0);
        let stamp = packet.pts.get() as f64 * tick;
        match self.timing {
            // Symphonia counts on from one fragment to the next, whatever their own times.
            Timing::Mp4 => {
                while let Some((_, time)) =
                    self.layout.fragments.pop_front_if(|(first, _)| *first <= self.packets)
                {
                    self.shift = time - stamp;
                }
            }
            _ if self.packets > 0 => {}
            // Only here is an encoder's delay counted in the timestamps. Elsewhere it lies before 0.
            Timing::Ogg if self.parameters.codec == CODEC_ID_OPUS => {
                self.shift = -self.earliest - self.encoder_delay().unwrap_or(0.0);
            }
            _ => self.shift = -self.earliest.max(0.0),
        }
        self.packets += 1;
        let start = stamp + packet.trim_start.get() as f64 * tick + self.shift;
        let seconds = packet.dur.get() as f64 * tick;
        Item::Packet(Timed { packet, start: (self.timing != Timing::None).then_some(start), seconds })
    }

    fn in_seconds(&self, frames: u64) -> Option<f64> {
        Some(frames as f64 / f64::from(self.parameters.sample_rate.filter(|&rate| rate > 0)?))
    }
}

fn choose(format: &dyn FormatReader, id: Option<u32>) -> Result<(Track, AudioCodecParameters), Problem> {
    let named = format.tracks().iter().find(|track| Some(track.id) == id);
    let track = named.or(format.default_track(TrackType::Audio)).or(format.first_track(TrackType::Audio));
    let track = track.ok_or("has no audio track")?;
    let parameters = track.codec_params.as_ref().and_then(|all| all.audio());
    Ok((track.clone(), parameters.ok_or_else(|| lacking("a codec"))?.clone()))
}

fn tick(base: TimeBase) -> f64 {
    f64::from(base.numer.get()) / f64::from(base.denom.get())
}

//! From a container, through its codec, onto the timeline.

use std::mem::take;

use symphonia::core::errors::Error;

use crate::codec::Codec;
use crate::container::{Container, Item, Timed};
use crate::error::{Problem, describe, unreadable};
use crate::input::Input;
use crate::timeline::{Sound, Timeline};

/// A few bad packets are a glitch. This many in a row are a damaged file.
const MAX_BAD_PACKETS: usize = 50;

pub struct Decoder {
    name: String,
    container: Container,
    codec: Option<Codec>,
    timeline: Timeline,
    /// The rate and the samples that the last packet called padding. They are, if its stream ends there.
    padding: (usize, Vec<f32>),
    bad_packets: usize,
}

impl Decoder {
    pub fn new(input: Input, name: &str) -> Result<Self, Problem> {
        let container = Container::open(input.open().map_err(unreadable)?)?;
        let (timeline, padding) = Default::default();
        Ok(Self { name: name.into(), container, codec: None, timeline, padding, bad_packets: 0 })
    }

    /// The length that the file claims.
    pub fn seconds(&self) -> Option<f64> {
        self.container.seconds().map(|seconds| self.timeline.base() + seconds)
    }

    /// Adds a packet's samples to `out`. False at the end.
    pub fn read(&mut self, out: &mut Sound) -> Result<bool, Problem> {
        match self.container.next()? {
            Item::Stream(parameters, edits) => {
                (self.codec, self.padding) = (Some(Codec::new(&parameters)?), Default::default());
                self.timeline.begin_stream(edits);
            }
            Item::Packet(timed) => self.decode(timed, out)?,
            Item::Nothing => {}
            Item::End => return Ok(false),
        }
        Ok(!self.timeline.is_complete())
    }

    pub fn finish(mut self, out: &mut Sound) -> Result<(), Problem> {
        if !self.timeline.is_complete() {
            self.container.check_end()?;
        }
        self.timeline.finish(out)
    }

    fn decode(
        &mut self,
        Timed { mut packet, start, seconds }: Timed,
        out: &mut Sound,
    ) -> Result<(), Problem> {
        let (rate, sound) = take(&mut self.padding);
        self.timeline.add(None, rate, &sound, out)?;
        let padding = take(&mut packet.trim_end).get() as usize;
        match self.codec.as_mut().expect("a stream comes before its packets").decode(&packet) {
            Ok((rate, mut samples)) => {
                self.padding = (rate, samples.split_off(samples.len().saturating_sub(padding)));
                self.bad_packets = 0;
                self.timeline.add(start, rate, &samples, out)
            }
            Err(error @ (Error::DecodeError(_) | Error::IoError(_)))
                if self.bad_packets < MAX_BAD_PACKETS =>
            {
                if self.bad_packets == 0 {
                    let (name, time) = (&self.name, self.timeline.end());
                    log::warn!("{name} is damaged at {time:.1} s, and heard as silence there: {error}");
                }
                self.bad_packets += 1;
                self.timeline.advance(start, seconds.min(1.0));
                Ok(())
            }
            Err(error) => Err(describe(error)),
        }
    }
}

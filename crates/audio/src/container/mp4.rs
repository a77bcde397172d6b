//! What Symphonia does not tell of MP4 and MOV (ISO/IEC 14496-12): which track is enabled, its edit list, and
//! when its fragments begin.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Seek, SeekFrom};

use symphonia::core::io::MediaSource;

use super::Layout;
use crate::error::{CONVERT, Problem, unreadable};
use crate::input::{big_endian, read_array, read_up_to, seekable};
use crate::timeline::{Edit, JITTER};

pub const MAGIC: [u8; 4] = *b"ftyp";
/// A rate of 1, in 16.16 bits.
const AS_RECORDED: u64 = 1 << 16;

#[derive(Default)]
struct Movie {
    timescale: u64,
    is_fragmented: bool,
    samples_in_fragments: u64,
    tracks: Vec<Track>,
    places: HashMap<u32, usize>,
    /// The place of the track whose fragment is being read.
    current: Option<usize>,
}

#[derive(Default)]
struct Track {
    id: u32,
    is_enabled: bool,
    handler: [u8; 4],
    timescale: u64,
    entries: Vec<Entry>,
    /// Each one's first sample, counted from the track's, and its time.
    fragments: VecDeque<(u64, f64)>,
    samples: u64,
}

/// Of an edit list.
struct Entry {
    /// In the movie's timescale.
    duration: u64,
    /// In the track's. Nothing is played if it is negative.
    media_time: i64,
    rate: u64,
}

pub fn open(source: Box<dyn MediaSource>) -> Result<(Layout, Box<dyn MediaSource>), Problem> {
    // Its index is usually at its end.
    let (mut source, mut movie) = (seekable(source).map_err(unreadable)?, Movie::default());
    let end = source.byte_len().unwrap_or(0);
    movie.read_boxes(&mut *source, *b"file", 0, end).and_then(|()| source.rewind()).map_err(unreadable)?;
    // Symphonia would count through them all, which takes minutes.
    if movie.samples_in_fragments > end {
        return Err("is damaged: it claims more packets than it has bytes".into());
    }
    Ok((movie.layout()?, source))
}

impl Movie {
    /// Passes over a box that is cut short: Symphonia says what is wrong with it.
    fn read_boxes(
        &mut self,
        file: &mut dyn MediaSource,
        parent: [u8; 4],
        mut at: u64,
        end: u64,
    ) -> io::Result<()> {
        while end - at >= 16 {
            file.seek(SeekFrom::Start(at))?;
            let (size, kind) = (big_endian(&read_array::<4>(file)?), read_array::<4>(file)?);
            let (header, size) = match size {
                0 => (8, end - at),
                1 => (16, big_endian(&read_array::<8>(file)?)),
                _ => (8, size),
            };
            if !(header..=end - at).contains(&size) {
                break;
            }
            match (&parent, &kind) {
                (b"file", b"moov" | b"moof")
                | (b"moov", b"trak")
                | (b"trak", b"edts" | b"mdia")
                | (b"mdia", b"minf")
                | (b"minf", b"stbl")
                | (b"moof", b"traf") => {
                    self.tracks.extend((&kind == b"trak").then(Track::default));
                    self.read_boxes(file, kind, at + header, at + size)?;
                }
                (b"moov", b"mvex") => self.is_fragmented = true,
                (b"edts", b"elst") => _ = self.note(&kind, &read_up_to(file, size - header)?),
                (b"moov", b"mvhd")
                | (b"trak", b"tkhd")
                | (b"mdia", b"mdhd" | b"hdlr")
                | (b"stbl", b"stsz")
                | (b"traf", b"tfhd" | b"tfdt" | b"trun") => {
                    self.note(&kind, &read_up_to(file, (size - header).min(24))?);
                }
                _ => {}
            }
            at += size;
        }
        Ok(())
    }

    /// Each of these boxes opens with a version and flags. Version 1 has times of 64 bits in place of 32.
    fn note(&mut self, kind: &[u8; 4], body: &[u8]) -> Option<()> {
        let field = |at: usize, length: usize| body.get(at..at + length).map(big_endian);
        let time = if field(0, 1)? == 1 { 8 } else { 4 };
        // After the times of creation and of modification.
        let third = field(4 + 2 * time, 4);
        match kind {
            b"mvhd" => self.timescale = third?,
            b"tkhd" => {
                let track = self.tracks.last_mut()?;
                (track.id, track.is_enabled) = (third? as u32, field(1, 3)? & 1 == 1);
                self.places.insert(track.id, self.tracks.len() - 1);
            }
            b"mdhd" => self.tracks.last_mut()?.timescale = third?,
            b"hdlr" => self.tracks.last_mut()?.handler = body.get(8..12)?.try_into().ok()?,
            b"stsz" => self.tracks.last_mut()?.samples = field(8, 4)?,
            b"elst" => {
                let entry = |bytes: &[u8]| {
                    let media_time = big_endian(&bytes[time..2 * time]);
                    Entry {
                        duration: big_endian(&bytes[..time]),
                        media_time: if time == 8 { media_time as i64 } else { (media_time as i32).into() },
                        rate: big_endian(&bytes[2 * time..]),
                    }
                };
                let entries = body.get(8..)?.chunks_exact(2 * time + 4).take(field(4, 4)? as usize);
                self.tracks.last_mut()?.entries = entries.map(entry).collect();
            }
            b"tfhd" => self.current = self.places.get(&(field(4, 4)? as u32)).copied(),
            b"tfdt" => {
                let track = &mut self.tracks[self.current?];
                track.fragments.push_back((track.samples, track.seconds(field(4, time)?)));
            }
            b"trun" => {
                self.samples_in_fragments += field(4, 4)?;
                self.tracks[self.current?].samples += field(4, 4)?;
            }
            _ => {}
        }
        Some(())
    }

    fn layout(mut self) -> Result<Layout, Problem> {
        if self.tracks.is_empty() {
            return Err("is truncated: it lacks its index".into());
        }
        let sounds = self.tracks.iter().enumerate().filter(|(_, track)| &track.handler == b"soun");
        let Some((place, sound)) = sounds.min_by_key(|(_, track)| !track.is_enabled) else {
            return Ok(Layout::default());
        };
        let mut edits = self.edits(sound);
        let is_retimed = sound.entries.iter().any(|entry| entry.is_played() && entry.rate != AS_RECORDED);
        if is_retimed || edits.windows(2).any(|pair| pair[1].from < pair[0].to - JITTER) {
            return Err(format!(
                "has an edit list that reorders its sound or changes its speed\n  {CONVERT}"
            ));
        }
        let shown = self.tracks.iter().filter(|track| matches!(&track.handler, b"soun" | b"vide"));
        let origin = shown.filter_map(|track| self.start(track)).reduce(f64::min).unwrap_or(0.0);
        edits.iter_mut().for_each(|edit| edit.at -= origin);
        let sound = self.tracks.swap_remove(place);
        Ok(Layout {
            track: Some(sound.id),
            tick: Some(sound.seconds(1)),
            edits: Some(edits),
            fragments: sound.fragments,
            ..Layout::default()
        })
    }

    fn edits(&self, track: &Track) -> Vec<Edit> {
        let (mut edits, mut at) = (Vec::new(), 0.0);
        for entry in &track.entries {
            let length = entry.duration as f64 / self.timescale.max(1) as f64;
            if entry.is_played() {
                let from = track.seconds(entry.media_time as u64);
                edits.push(Edit { from, to: from + length, at });
            }
            at += length;
        }
        match edits.last_mut() {
            // The list was written before the length was known.
            Some(last) if self.is_fragmented || last.to == last.from => last.to = f64::INFINITY,
            Some(_) => {}
            None => edits.push(Edit::whole(at)),
        }
        edits
    }

    /// When the track's first sample is played.
    fn start(&self, track: &Track) -> Option<f64> {
        // Samples in the index come before those in fragments, and begin at 0.
        let first = track.fragments.front().filter(|(sample, _)| *sample == 0).map_or(0.0, |(_, time)| *time);
        self.edits(track).first().map(|edit| edit.at + (first - edit.from).max(0.0))
    }
}

impl Track {
    fn seconds(&self, ticks: u64) -> f64 {
        ticks as f64 / self.timescale.max(1) as f64
    }
}

impl Entry {
    /// A rate of 0 holds a picture still, and is silent.
    fn is_played(&self) -> bool {
        self.media_time >= 0 && self.rate != 0
    }
}

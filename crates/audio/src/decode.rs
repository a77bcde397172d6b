//! From a container's packets to one channel of samples. An error reads on from the file's name.

use std::io::ErrorKind;

use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_AC3, CODEC_ID_DCA, CODEC_ID_EAC3, CODEC_ID_OPUS, CODEC_ID_PCM_ALAW,
    CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F64LE, CODEC_ID_PCM_MULAW, CODEC_ID_SPEEX, CODEC_ID_WMA,
};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};

use crate::resample::Resampler;

const CONVERT: &str = "convert it: ffmpeg -i FILE -ar 16000 -ac 1 converted.flac";
/// A few bad packets are a glitch. This many in a row are a damaged file.
const MAX_BAD_PACKETS: usize = 50;

pub struct Decoder {
    name: String,
    format: Box<dyn FormatReader>,
    stream: Stream,
    resampler: Option<Resampler>,
    /// Decoded so far.
    elapsed: f64,
    bad_packets: usize,
}

struct Stream {
    track: u32,
    codec: Box<dyn AudioDecoder>,
    /// What the header says, where that can be believed.
    seconds: Option<f64>,
    /// Whether its bytes may end anywhere, since it was written to a pipe or has no index.
    is_open_ended: bool,
    /// The seconds that an open-ended WAV claims. Symphonia reads no further.
    ceiling: Option<f64>,
}

impl Decoder {
    pub fn new(source: Box<dyn MediaSource>, name: &str) -> Result<Self, String> {
        let source = MediaSourceStream::new(source, Default::default());
        let probed = symphonia::default::get_probe().probe(
            &Hint::new(),
            source,
            Default::default(),
            Default::default(),
        );
        let format = probed.map_err(|error| match error {
            Error::Unsupported(what) if what.contains("probe") => {
                format!("is not audio, or not in a format that Portfire reads\n  if it plays, {CONVERT}")
            }
            error => describe(error),
        })?;
        let stream = Stream::of(&*format)?;
        Ok(Self { name: name.into(), format, stream, resampler: None, elapsed: 0.0, bad_packets: 0 })
    }

    pub fn seconds(&self) -> Option<f64> {
        self.stream.seconds
    }

    /// Adds a packet's samples to `out`. False at the end.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool, String> {
        let mut packet = match self.format.next_packet() {
            Ok(Some(packet)) if packet.track_id == self.stream.track => packet,
            Ok(Some(_)) => return Ok(true),
            Ok(None) => return self.finish(out),
            Err(error) if is_end(&error) && self.stream.is_open_ended => return self.finish(out),
            // Ogg streams may follow one another.
            Err(Error::ResetRequired) => {
                self.stream = Stream { seconds: None, ..Stream::of(&*self.format)? };
                return Ok(true);
            }
            Err(error) => return Err(describe(error)),
        };
        // Else an MP3 is cut at its stated length, which may be a guess, or that of the first of several joined.
        packet.trim_end = Default::default();
        let decoded = match self.stream.codec.decode(&packet) {
            Ok(decoded) => decoded,
            Err(error @ (Error::DecodeError(_) | Error::IoError(_)))
                if self.bad_packets < MAX_BAD_PACKETS =>
            {
                if self.bad_packets == 0 {
                    log::warn!(
                        "{} is damaged at {:.1} s, and heard as silence there: {error}",
                        self.name,
                        self.elapsed
                    );
                }
                self.bad_packets += 1;
                if let Some(resampler) = &mut self.resampler {
                    let frames = (packet.dur.get() as usize).min(resampler.rate);
                    self.elapsed += frames as f64 / resampler.rate as f64;
                    resampler.push(&vec![0.0; frames], out);
                }
                return Ok(true);
            }
            Err(error) => return Err(describe(error)),
        };
        let (rate, channels) = (decoded.spec().rate() as usize, decoded.spec().channels().count().max(1));
        let mut samples = Vec::<f32>::new();
        decoded.copy_to_vec_interleaved(&mut samples);
        let mono: Vec<f32> =
            samples.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32).collect();
        if let Some(old) = self.resampler.take_if(|resampler| resampler.rate != rate) {
            old.finish(out);
        }
        let resampler = self.resampler.take().map_or_else(|| Resampler::new(rate), Ok)?;
        self.resampler.insert(resampler).push(&mono, out);
        (self.elapsed, self.bad_packets) = (self.elapsed + mono.len() as f64 / rate as f64, 0);
        Ok(true)
    }

    fn finish(&mut self, out: &mut Vec<f32>) -> Result<bool, String> {
        // Codecs pad their ends a little.
        if let Some(claimed) = self.stream.seconds.filter(|claimed| self.elapsed < claimed - 0.25) {
            return Err(format!("is truncated: it has {:.1} s of {claimed:.1}", self.elapsed));
        }
        if let Some(ceiling) = self.stream.ceiling.filter(|ceiling| self.elapsed > ceiling - 0.25) {
            return Err(format!(
                "outgrows the 2 GiB that its header claims, at {ceiling:.0} s\n  record it as FLAC, or in one channel at 16,000 Hz"
            ));
        }
        self.resampler
            .take()
            .filter(|_| self.elapsed > 0.0)
            .ok_or("is empty: it has no samples")?
            .finish(out);
        Ok(false)
    }
}

impl Stream {
    fn of(format: &dyn FormatReader) -> Result<Self, String> {
        let track = format.default_track(TrackType::Audio).or(format.first_track(TrackType::Audio));
        let track = track.ok_or("has no audio track")?;
        let lacking = |codec: &str| format!("holds {codec}, which Portfire does not decode\n  {CONVERT}");
        let parameters =
            track.codec_params.as_ref().and_then(|all| all.audio()).ok_or_else(|| lacking("a codec"))?;
        let codec = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
        let codec = codec.map_err(|error| match (parameters.codec, error) {
            (CODEC_ID_OPUS, _) => lacking("Opus"),
            (CODEC_ID_SPEEX, _) => lacking("Speex"),
            (CODEC_ID_AC3 | CODEC_ID_EAC3, _) => lacking("Dolby AC-3"),
            (CODEC_ID_DCA, _) => lacking("DTS"),
            (CODEC_ID_WMA, _) => lacking("WMA"),
            (CODEC_ID_AAC, Error::Unsupported(_)) => lacking("AAC in surround or high-efficiency form"),
            (_, error) => describe(error),
        })?;
        let is_open_ended = is_open_ended(format, track, parameters);
        let length = track.num_frames.zip(parameters.sample_rate);
        let claimed = length.map(|(frames, rate)| frames as f64 / f64::from(rate));
        let ceiling = claimed.filter(|_| is_open_ended && format.format_info().short_name == "wave");
        Ok(Self {
            track: track.id,
            codec,
            seconds: claimed.filter(|_| !is_open_ended),
            is_open_ended,
            ceiling,
        })
    }
}

fn is_open_ended(format: &dyn FormatReader, track: &Track, parameters: &AudioCodecParameters) -> bool {
    match format.format_info().short_name {
        // A writer that cannot go back to the header claims about 2 GiB, or 4.
        "wave" => track.num_frames.is_none_or(|frames| {
            let channels = parameters.channels.as_ref().map_or(1, |channels| channels.count()) as u64;
            let sample_bytes = match parameters.codec {
                CODEC_ID_PCM_ALAW | CODEC_ID_PCM_MULAW => 1,
                CODEC_ID_PCM_F32LE => 4,
                CODEC_ID_PCM_F64LE => 8,
                _ => parameters.bits_per_sample.unwrap_or(0).div_ceil(8),
            };
            let bytes = frames.saturating_mul(channels * u64::from(sample_bytes));
            (0x7fff_0000..=0x8000_0000).contains(&bytes)
        }),
        // Without an encoder's own header, the length is a guess from the first frames.
        "mp1" | "mp2" | "mp3" | "aac" => track.delay.is_none(),
        _ => false,
    }
}

fn is_end(error: &Error) -> bool {
    matches!(error, Error::IoError(error) if error.kind() == ErrorKind::UnexpectedEof)
}

fn describe(error: Error) -> String {
    match error {
        _ if is_end(&error) => "is truncated: it ends in the middle of its data".into(),
        Error::Unsupported(what) if what.contains("missing moov") => {
            "is truncated: it lacks its index".into()
        }
        Error::IoError(error) => format!("cannot be read: {error}"),
        Error::Unsupported(what) => {
            format!("is in a form that Portfire does not decode ({what})\n  {CONVERT}")
        }
        error => format!("is damaged or truncated: {error}"),
    }
}

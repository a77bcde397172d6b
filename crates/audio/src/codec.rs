//! From a packet to one channel of samples.

use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_AC3, CODEC_ID_DCA, CODEC_ID_EAC3, CODEC_ID_OPUS, CODEC_ID_SPEEX, CODEC_ID_WMA,
};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::errors::Error;
use symphonia::core::packet::Packet;

use crate::error::{Problem, describe, lacking};
use crate::opus::{self, Opus};

pub enum Codec {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

impl Codec {
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self, Problem> {
        if parameters.codec == CODEC_ID_OPUS {
            return Ok(Self::Opus(Box::new(Opus::new(
                parameters.extra_data.as_deref().unwrap_or_default(),
            )?)));
        }
        let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
        decoder.map(Self::Other).map_err(|error| match (parameters.codec, error) {
            (CODEC_ID_SPEEX, _) => lacking("Speex"),
            (CODEC_ID_AC3 | CODEC_ID_EAC3, _) => lacking("Dolby AC-3"),
            (CODEC_ID_DCA, _) => lacking("DTS"),
            (CODEC_ID_WMA, _) => lacking("WMA"),
            (CODEC_ID_AAC, Error::Unsupported(_)) => lacking("AAC in surround or high-efficiency form"),
            (_, error) => describe(error),
        })
    }

    /// The rate, and the samples.
    pub fn decode(&mut self, packet: &Packet) -> Result<(usize, Vec<f32>), Error> {
        let decoded = match self {
            Self::Opus(decoder) => {
                let samples =
                    decoder.decode(&packet.data).map_err(|_| Error::DecodeError("opus: invalid packet"))?;
                return Ok((opus::RATE, samples));
            }
            Self::Other(decoder) => decoder.decode(packet)?,
        };
        let (channels, mut samples) = (decoded.spec().channels().count().max(1), Vec::<f32>::new());
        decoded.copy_to_vec_interleaved(&mut samples);
        let mix = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        Ok((decoded.spec().rate() as usize, samples.chunks(channels).map(mix).collect()))
    }
}

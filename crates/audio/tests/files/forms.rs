//! Opus, RF64, and files that were joined.

use std::io::{Cursor, Read, repeat};

use opus_pure::{OggOpusReader, OpusMode};
use portfire_audio::{Audio, RATE};

use crate::{Studio, assert_is_at, cosine, play, played};

#[test]
fn opus_is_as_in_libopus_in_each_mode() {
    let studio = Studio::new();
    for (options, mode) in [
        ("-ar 8000 -b:a 8k -application voip -frame_duration 60", OpusMode::SilkOnly),
        ("-ar 16000 -b:a 16k -application voip -frame_duration 120", OpusMode::SilkOnly),
        ("-ar 16000 -b:a 20k -application voip -ac 2", OpusMode::SilkOnly),
        ("-ar 48000 -b:a 24k -application voip -cutoff 20000", OpusMode::Hybrid),
        ("-ar 48000 -b:a 32k -application voip -cutoff 12000 -ac 2", OpusMode::Hybrid),
        ("-ar 48000 -b:a 96k -application lowdelay -ac 2", OpusMode::CeltOnly),
        ("-ar 48000 -b:a 96k -frame_duration 2.5", OpusMode::CeltOnly),
    ] {
        let file = studio.ffmpeg(&format!("-i speech.wav -c:a libopus {options} a.opus"));
        let mut reader = OggOpusReader::new(Cursor::new(&file)).unwrap();
        let mut packets = std::iter::from_fn(|| reader.read_packet().unwrap());
        assert!(packets.any(|packet| opus_pure::packet::mode(&packet.data).unwrap() == mode), "{options}");

        // Through our resampler too, so that only the decoders differ.
        let theirs =
            studio.ffmpeg("-c:a libopus -request_sample_fmt flt -i a.opus -c:a pcm_f32le theirs.wav");
        let (ours, theirs) = (played(&file, options), played(&theirs, options));
        assert_eq!(ours.len(), theirs.len(), "{options}");
        let error = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(error < 1e-3, "{options}: {error}");
    }
}

#[test]
fn opus_in_each_container_and_layout() {
    let studio = Studio::new();
    let speech = studio.speech();
    for output in [
        "a.webm",
        "a.mp4",
        "-f webm -live 1 -",
        "-f ogg -",
        "-f mp4 -movflags frag_keyframe+delay_moov -frag_duration 1000000 -",
        "-ac 6 -mapping_family 1 a.ogg",
        "-af pan=6.1|c2=c0 -mapping_family 1 a.mp4",
        "-af pan=stereo|c1=c0 -mapping_family 255 a.mkv",
    ] {
        let sound = played(&studio.ffmpeg(&format!("-i speech.wav -c:a libopus {output}")), output);
        assert!(sound.len().abs_diff(speech.len()) < RATE / 40, "{output}: {}", sound.len());
        assert_is_at(&sound, 4.0, (&speech, 4.0), 0.008, output);
    }
}

#[test]
fn a_voice_note_need_not_mark_its_last_page() {
    let studio = Studio::new();
    let file = studio.ffmpeg("-i speech.wav a.opus");
    let last_page = file.windows(4).rposition(|it| it == b"OggS").unwrap();
    let sound = played(&file[..last_page], "five pages");
    assert!(sound.len().abs_diff(5 * RATE) < RATE / 20, "{}", sound.len());
    assert_is_at(&sound, 4.0, (&studio.speech(), 4.0), 0.0005, "five pages");
}

#[test]
fn a_browsers_recording_need_not_state_any_size() {
    let mut file = Studio::new().ffmpeg("-i speech.wav -f webm -live 1 -cluster_time_limit 1000 -");
    let expected = played(&file, "sized");
    let clusters: Vec<_> =
        (0..file.len()).filter(|&at| file[at..].starts_with(b"\x1f\x43\xb6\x75")).collect();
    assert!(clusters.len() > 4);
    for size in clusters.into_iter().map(|at| at + 4) {
        let more = file[size].leading_zeros() as usize;
        file[size..=size + more].fill(0xff);
        file[size] >>= more;
    }
    assert!(played(&file, "unsized") == expected);
}

#[test]
fn opus_has_the_gain_of_its_header() {
    let studio = Studio::new();
    let sixth = 6i16 * 256;
    for (name, marker, offset, gain) in [
        ("a.mka", &b"OpusHead"[..], 16, (-sixth).to_le_bytes()),
        ("a.mp4", b"dOps", 12, (-sixth).to_be_bytes()),
    ] {
        let mut file = studio.ffmpeg(&format!("-i speech.wav -c:a libopus {name}"));
        let peak = |file: &[u8]| played(file, name).into_iter().fold(0.0, f32::max);
        let (loud, at) =
            (peak(&file), file.windows(marker.len()).position(|it| it == marker).unwrap() + offset);
        file[at..at + 2].copy_from_slice(&gain);
        assert!((peak(&file) / loud - 0.501).abs() < 1e-3, "{name}");
    }
}

#[test]
fn rf64_is_read_to_the_length_in_its_header() {
    let studio = Studio::new();
    let file = studio.ffmpeg("-i speech.wav -rf64 always a.wav");
    assert!(file.starts_with(b"RF64"));
    let with_tags = [&file[..], b"LIST\x04\0\0\0INFO"].concat();
    let broadcast = [b"BW64", &file[4..]].concat();
    for file in [&file, &with_tags, &broadcast, &studio.ffmpeg("-i speech.wav -rf64 always -f wav -")] {
        assert!(played(file, "RF64") == studio.speech());
    }
    let error = play(Audio::bytes("half", file[..file.len() / 2].to_vec())).unwrap_err();
    assert!(error.to_string().starts_with("half is truncated: it has 2."), "{error}");
}

/// Eight channels of f64 pass 4 GiB in 70 minutes.
#[test]
fn a_wav_may_be_longer_than_32_bits_can_say() {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let format = [b"fmt ", &words(&[16, 3 | 8 << 16, 16_000, 64 * 16_000, 64 | 64 << 16])[..]].concat();
    let open =
        |header: Vec<u8>, bytes| Audio::reader("pipe", Cursor::new(header).chain(repeat(0).take(bytes)));

    let sizes = words(&[28, 0, 0, 0, 2, 0, 0, 0]);
    let mut long = open(
        [b"RF64\xff\xff\xff\xffWAVEds64", &sizes[..], &format, b"data\xff\xff\xff\xff"].concat(),
        8 << 30,
    );
    long.peek(1).unwrap();
    assert_eq!(long.seconds(), Some((8u64 << 30) as f64 / 64.0 / 16_000.0));

    // What sox and eSpeak write to a pipe.
    let piped = [b"RIFF", &words(&[0x7fff_f024])[..], b"WAVE", &format, b"data", &words(&[0x7fff_f000])];
    assert_eq!(play(open(piped.concat(), 64 * 16_000)).unwrap().len(), 16_000);
}

#[test]
fn joined_files_are_heard_one_after_another() {
    let studio = Studio::new();
    let speech = studio.speech();
    studio.ffmpeg("-f lavfi -i nullsrc=s=300x300,geq=random(1)*255:128:128 -frames:v 1 cover.png");
    let length = speech.len() as f64 / RATE as f64;
    // A bare frame does not say how much of it is an encoder's delay or padding, as Ogg does.
    for (parts, slack) in [
        (
            &["-ar 44100 -ac 2 a.mp3", "-ar 22050 a.mp3", "-ar 44100 a.mp3", "-ar 48000 -b:a 128k a.mp2"][..],
            0.15,
        ),
        (
            &["-ar 44100 -write_id3v1 1 -metadata title=A a.mp3", "-i cover.png -c:v copy -ar 32000 a.mp3"],
            0.15,
        ),
        (&["-ar 44100 -ac 2 a.aac", "-ar 24000 a.aac"], 0.15),
        (&["-ar 44100 -ac 2 a.ogg", "a.opus", "-ar 22050 a.ogg", "-ac 2 a.opus", "-c:a flac a.oga"], 0.001),
        (&["-fflags +bitexact a.opus"; 2], 0.001),
    ] {
        let files: Vec<_> =
            parts.iter().map(|part| studio.ffmpeg(&format!("-i speech.wav {part}"))).collect();
        let sound = played(&files.concat(), parts[1]);
        for (number, part) in parts.iter().enumerate() {
            let number = number as f64;
            assert_is_at(&sound, number * length + 4.0, (&speech, 4.0), slack * number.clamp(0.5, 2.0), part);
        }
        let extra = sound.len().abs_diff(parts.len() * speech.len()) as f64 / RATE as f64;
        assert!(extra < slack * parts.len() as f64, "{parts:?}: {extra}");
    }
}

#[test]
fn bare_frames_of_every_rate_and_size_are_all_found() {
    let studio = Studio::new();
    let rates = [8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000];
    let outputs = rates.map(|rate| format!("-ar {rate} -q:a 0 a.mp3")).into_iter();
    for output in outputs
        .chain(["-ar 44100 -b:a 384k -ac 2 a.mp2", "-ar 22050 a.mp2", "-ar 8000 a.aac"].map(String::from))
    {
        let ours = played(&studio.ffmpeg(&format!("-i speech.wav -t 3 {output}")), &output);
        let theirs = studio.decoded(&format!("-i {}", output.rsplit(' ').next().unwrap()));
        let length = theirs.len();
        assert!(ours.len() + 1 >= length && cosine(&ours[..length - 1], &theirs) > 0.97, "{output}");
    }
}

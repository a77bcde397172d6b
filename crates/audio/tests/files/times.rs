//! Which track is heard, and when.

use portfire_audio::{Audio, RATE};

use crate::{Studio, assert_is_at, index, play, played};

const FRAGMENTS: &str = "-frag_duration 1000000 -movflags frag_keyframe+delay_moov";

/// ffmpeg's options, and by how much they may miss. Where it writes no delay for AAC or Vorbis, it moves all
/// the tracks, or leaves the sound late, by one frame. In WebM, version 5 takes Opus's delay off twice.
fn containers() -> Vec<(String, f64)> {
    let fragmented = format!("{FRAGMENTS} -c:a aac a.mp4");
    let all = [
        ("-c:a aac a.mp4", 0.002),
        ("-c:a libopus a.mp4", 0.002),
        ("-c:a libmp3lame a.mp4", 0.002),
        (&fragmented, 0.002),
        ("-c:v mpeg4 -bf 2 -c:a aac a.mov", 0.002),
        ("-c:a libopus a.webm", 0.008),
        ("-c:a libopus -live 1 a.webm", 0.008),
        ("-c:a libvorbis a.webm", 0.025),
        ("-c:a aac a.mkv", 0.025),
        ("-c:a flac a.mkv", 0.002),
    ];
    all.map(|(options, slack)| (format!("-c:v copy -ar 48000 {options}"), slack)).into()
}

#[test]
fn sound_that_starts_after_the_picture_is_heard_then() {
    let studio = Studio::with_video();
    let speech = studio.speech();
    let more = ["-c:v mpeg4 -c:a pcm_s16le a.mov", "-c:v libtheora -c:a libopus a.ogv"];
    for (output, slack) in containers().into_iter().chain(more.map(|output| (output.into(), 0.002))) {
        let file = studio.ffmpeg(&format!("-i video.mkv -itsoffset 5 -i speech.wav {output}"));
        assert_is_at(&played(&file, &output), 9.0, (&speech, 4.0), slack, &output);
        let mut audio = Audio::bytes(&output, file);
        audio.peek(1).unwrap();
        assert!(audio.position().abs_diff(5 * RATE) < RATE / 20, "{output}: {}", audio.position());
    }
}

#[test]
fn an_encoders_delay_is_not_heard() {
    let studio = Studio::with_video();
    let speech = studio.speech();
    for (output, slack) in containers() {
        let file = studio.ffmpeg(&format!("-i video.mkv -i speech.wav {output}"));
        assert_is_at(&played(&file, &output), 4.0, (&speech, 4.0), slack, &output);
    }
    for output in ["a.m4a", "a.mp3", "a.ogg", "a.opus"] {
        let file = studio.ffmpeg(&format!("-i speech.wav {output}"));
        assert_is_at(&played(&file, output), 4.0, (&speech, 4.0), 0.0005, output);
    }
}

#[test]
fn time_begins_with_the_earliest_track() {
    let studio = Studio::with_video();
    let speech = studio.speech();
    for (output, slack) in containers() {
        let file =
            studio.ffmpeg(&format!("-i video.mkv -itsoffset 5 -i speech.wav -output_ts_offset 600 {output}"));
        assert_is_at(&played(&file, &output), 9.0, (&speech, 4.0), slack, &output);
    }
    // As in a capture of a stream. The encoder's delay is then heard, since it no longer lies before 0.
    for output in ["a.opus", "a.ogg", "a.webm", "a.m4a"] {
        let file = studio.ffmpeg(&format!("-i speech.wav -ar 48000 -output_ts_offset 600 {output}"));
        assert_is_at(&played(&file, output), 4.0, (&speech, 4.0), 0.025, output);
        let mut audio = Audio::bytes(output, file);
        audio.peek(1).unwrap();
        assert!((audio.seconds().unwrap() - 5.7).abs() < 0.1, "{output}: {:?}", audio.seconds());
    }
}

#[test]
fn a_hole_in_the_timestamps_is_kept() {
    let studio = Studio::with_video();
    let speech = studio.speech();
    for hole in [0.5, 6.0] {
        let filter = format!("-af asetpts=PTS+gte(T\\,2)*{hole}/TB");
        for (output, slack) in containers().into_iter().chain([("-vn a.opus".into(), 0.002)]) {
            let file = studio.ffmpeg(&format!("-i video.mkv -i speech.wav {filter} {output}"));
            let sound = played(&file, &output);
            assert_is_at(&sound, 0.5, (&speech, 0.5), slack, &output);
            assert_is_at(&sound, 4.0 + hole, (&speech, 4.0), slack, &output);
        }
    }
}

#[test]
fn a_hole_of_a_year_takes_no_memory() {
    let file =
        Studio::new().ffmpeg("-i speech.wav -af asetpts=PTS+gte(T\\,2)*31536000/TB -c:a pcm_s16le a.mka");
    let mut audio = Audio::bytes("a.mka", file);
    let first = audio.peek(usize::MAX).unwrap().len();
    audio.skip(first);
    assert!(first < 3 * RATE && audio.position().abs_diff(first + 31_536_000 * RATE) < RATE / 100);
}

#[test]
fn the_default_track_is_heard() {
    let studio = Studio::with_video();
    let speech = studio.speech();
    let inputs = "-i video.mkv -f lavfi -i sine=d=6 -i speech.wav -map 0 -map 1 -map 2 -map 1";
    for (output, slack) in containers() {
        let flags = "-disposition:a:0 0 -disposition:a:1 default -disposition:a:2 0";
        let file = studio.ffmpeg(&format!("{inputs} {flags} {output}"));
        assert_is_at(&played(&file, &output), 4.0, (&speech, 4.0), slack, &output);
    }
}

/// An M4A whose index comes last, so that it can grow, with edits of milliseconds, media time and rate.
fn edited(studio: &Studio, edits: &[(u32, i32, u16)]) -> Vec<u8> {
    let mut file = studio.ffmpeg("-i speech.wav -c:a alac -movie_timescale 1000 a.m4a");
    let find = |file: &[u8], kind: &[u8]| file.windows(4).rposition(|it| it == kind).unwrap() - 4;
    for kind in [b"moov", b"trak", b"edts", b"elst"] {
        let at = find(&file, kind);
        let size = u32::from_be_bytes(file[at..at + 4].try_into().unwrap()) + 12 * (edits.len() as u32 - 1);
        file[at..at + 4].copy_from_slice(&size.to_be_bytes());
    }
    let words = edits.iter().flat_map(|&(length, time, rate)| [length, time as u32, u32::from(rate) << 16]);
    let at = find(&file, b"elst") + 12;
    file.splice(at..at + 16, [edits.len() as u32].into_iter().chain(words).flat_map(u32::to_be_bytes));
    file
}

#[test]
fn an_edit_list_cuts_and_spaces_the_sound() {
    let studio = Studio::new();
    let speech = studio.speech();
    let file = edited(&studio, &[(1000, 8000, 1), (500, 32_000, 1), (3000, -1, 1), (1000, 64_000, 1)]);
    let part = |from: f64, to: f64| &speech[index(from)..index(to)];
    let expected = [part(0.5, 1.5), part(2.0, 2.5), &[0.0; 3 * RATE], part(4.0, 5.0)].concat();
    assert!(played(&file, "edited") == expected);

    for edits in [[(1000, 32_000, 1), (1000, 0, 1)], [(1000, 0, 1), (1000, 16_000, 2)]] {
        let error = play(Audio::bytes("it", edited(&studio, &edits))).unwrap_err().to_string();
        assert!(
            error.contains("reorders its sound or changes its speed") && error.contains("ffmpeg"),
            "{error}"
        );
    }
}

//! Prints what is said, and when: `cargo run --release --example transcribe -- openai/whisper-small talk.mp3`.

use portfire::{Audio, Options, TranscribeSettings, Transcriber};

fn main() -> anyhow::Result<()> {
    let [_, model, file] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: transcribe MODEL AUDIO")
    };
    let mut transcriber = Transcriber::load(model, &Options::default())?;

    let transcript = transcriber.transcribe(Audio::file(file), &TranscribeSettings::default())?;
    for segment in transcript.segments {
        println!("{:6.2} to {:6.2}:{}", segment.start, segment.end, segment.text);
    }
    Ok(())
}

"""Recordings for the tests, spoken by eSpeak NG and encoded by ffmpeg."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SENTENCES = "The weather is cold today. Please close the window, and bring me a cup of tea."
# Each recording's voice and text.
SPOKEN = {
    "english": ("en-us", SENTENCES),
    "spanish": ("es", "Buenos días. Hoy hace mucho frío, y quiero una taza de café con leche."),
    "long": ("en-us", " ".join((HERE / "long_prompt.txt").read_text("utf-8").split()[:200])),
}
# Copies of english.wav, as people save them.
COPIES = {
    "8k-8bit.wav": "-ar 8000 -c:a pcm_u8",
    "96k-24bit-stereo.WAV": "-ar 96000 -ac 2 -c:a pcm_s24le",
    "44k-float-surround.wav": "-ar 44100 -ac 6 -c:a pcm_f32le",
    "stereo.mp3": "-ar 44100 -ac 2",
    "no-header.mp3": "-ar 22050 -q:a 4 -write_xing 0",
    "mp3-called.wav": "-ar 48000 -f mp3",
    "stereo.flac": "-ar 48000 -ac 2",
    "stereo.ogg": "-ar 44100 -ac 2 -c:a libvorbis",
    "stereo.m4a": "-ar 44100 -ac 2",
    "opus.ogg": "-ar 48000 -c:a libopus",
}
WITHOUT_SPEECH = {
    "silence": "anullsrc=r=16000:cl=mono",
    "white": "anoisesrc=r=16000:c=white:a=0.1:seed=1",
    "brown": "anoisesrc=r=16000:c=brown:a=0.5:seed=1",
    "hum": "sine=r=16000:f=50",
}


def ffmpeg(*words: str | Path, source: bytes | None = None) -> None:
    subprocess.run(["ffmpeg", "-v", "error", *words], input=source, check=True)


def write(folder: Path) -> None:
    folder.mkdir()
    for name, (voice, text) in SPOKEN.items():
        speak = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
        spoken = subprocess.run(speak, capture_output=True, check=True).stdout
        ffmpeg("-i", "-", "-ar", "16000", folder / f"{name}.wav", source=spoken)
        (folder / f"{name}.txt").write_text(text, "utf-8")
        if name == "english":
            # Its header claims 2 GiB.
            (folder / "piped.wav").write_bytes(spoken)
    for name, options in COPIES.items():
        ffmpeg("-i", folder / "english.wav", *options.split(), folder / name)
    (folder / "joined.mp3").write_bytes(2 * (folder / "stereo.mp3").read_bytes())
    for name, source in WITHOUT_SPEECH.items():
        ffmpeg("-f", "lavfi", "-i", source, "-t", "40", folder / f"{name}.wav")

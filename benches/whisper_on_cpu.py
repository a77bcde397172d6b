"""Times Whisper in 8 bits on the CPU, in faster-whisper and in Portfire, turn by turn.

    python benches/whisper_on_cpu.py target/release/portfire MODEL_FOLDER RECORDING

Needs faster-whisper, and torch and transformers to convert the model for it. Both times include
loading the model and reading the recording; Portfire's also includes quantising.
"""

import difflib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel, decode_audio

RUNS = 5
MIN_AGREEMENT = 0.8


def faster_whisper(folder: str, recording: str, beams: int) -> str:
    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=os.cpu_count())
    segments, _ = model.transcribe(recording, beam_size=beams)
    return " ".join(segment.text for segment in segments)


def portfire(command: str, folder: str, recording: str, beams: int) -> str:
    flags = f"transcribe --device cpu --quant q8_0 --beam-size {beams} -m".split()
    words = [command, *flags, folder, recording]
    return subprocess.run(words, capture_output=True, check=True, text=True).stdout


def timed(work: Callable[[], str]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    text = work()
    return time.perf_counter() - start, re.findall(r"\w+", text.lower())


def main(command: str, folder: str, recording: str) -> None:
    seconds = len(decode_audio(recording)) / 16000
    with tempfile.TemporaryDirectory() as converted:
        converter = TransformersConverter(folder, copy_files=["tokenizer.json"])
        converter.convert(converted, quantization="int8", force=True)
        for beams in [1, 5]:
            peer = partial(faster_whisper, converted, recording, beams)
            own = partial(portfire, command, folder, recording, beams)
            theirs, ours = zip(*[(timed(peer), timed(own)) for _ in range(RUNS)], strict=True)
            agreement = difflib.SequenceMatcher(
                None, theirs[0][1], ours[0][1], autojunk=False
            ).ratio()
            if agreement < MIN_AGREEMENT:
                sys.exit(f"only {agreement:.0%} of the words agree, with {beams} beams")
            a, b = (seconds / statistics.median(run[0] for run in runs) for runs in [theirs, ours])
            print(
                f"{beams} beams: faster-whisper {a:.1f}, Portfire {b:.1f} s of audio a second,"
                f" {b / a:.2f}x; {agreement:.0%} of the words agree"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

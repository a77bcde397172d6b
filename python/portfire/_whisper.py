"""Speech to text."""

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portfire import _native
from portfire._calls import Quant, StrPath, result


@dataclass(frozen=True)
class Word:
    """A word with its punctuation and the space before it. Times are in seconds."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    """A phrase or a sentence. It has `words` only if they were asked for."""

    start: float
    end: float
    text: str
    words: list[Word]


@dataclass(frozen=True)
class Transcript:
    """What was said. The language is `None` if none was given and nothing was said."""

    text: str
    language: str | None
    segments: list[Segment]


class Whisper:
    """A Whisper model: a hub name or a folder. The options are those of `portfire transcribe`."""

    def __init__(
        self,
        model: StrPath,
        *,
        device: str = "auto",
        quant: Quant | None = None,
        gpu_memory: int | None = None,
        beam_size: int = 5,
    ) -> None:
        options = {"device": device, "quant": quant, "gpu_memory": gpu_memory}
        self._model = _native.Whisper(os.fspath(model), options | {"beam_size": beam_size})

    @property
    def device(self) -> str:
        """What runs the model, such as `cpu` or `hip:0`."""
        return self._model.device

    def transcribe(
        self,
        audio: StrPath | NDArray[np.floating[Any]],
        *,
        language: str | None = None,
        translate: bool = False,
        initial_prompt: str | None = None,
        word_timestamps: bool = False,
    ) -> Transcript:
        """Takes a file's path, or one channel of samples at 16,000 Hz, from -1 to 1."""
        settings = {
            "language": language,
            "translate": translate,
            "initial_prompt": initial_prompt,
            "word_timestamps": word_timestamps,
        }
        heard = json.loads(result(self._model.transcribe(_recording(audio), settings)))
        segments = [_segment(segment) for segment in heard["segments"]]
        return Transcript(heard["text"], heard["language"], segments)


def _recording(audio: StrPath | NDArray[np.floating[Any]]) -> str | NDArray[np.float32]:
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio)
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise ValueError(
            f"audio must be a path, or one channel of floats, not {samples.dtype} {samples.shape}"
        )
    return np.ascontiguousarray(samples, dtype=np.float32)


def _segment(fields: dict[str, Any]) -> Segment:
    words = [Word(**word) for word in fields.get("words", [])]
    return Segment(fields["start"], fields["end"], fields["text"], words)

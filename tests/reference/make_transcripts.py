"""Records in expected/ what transformers hears, in f32, in the recordings of the data folder."""

import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration

from make_expected import Case, write

RATE = 16000
EARLIER = "A story about winter."


def samples(path: Path) -> Any:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def hear(model: Any, audio: Any, **options: Any) -> Any:
    seconds = model.config.max_source_positions // 50
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=seconds)
    whole = {"truncation": False, "padding": "longest"} if len(audio) > seconds * RATE else {}
    inputs = extractor(
        audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
    )
    return model.generate(**inputs, return_timestamps=True, return_segments=True, **options)


def real_cases(path: Path) -> Iterator[Case]:
    model, tokenizer = load(path), AutoTokenizer.from_pretrained(path)
    runs: list[tuple[str, dict[str, Any]]] = [("english", {}), ("english", {"num_beams": 5})]
    if model.generation_config.is_multilingual:
        runs += [("spanish", {}), ("spanish", {"num_beams": 5}), ("spanish", {"task": "translate"})]
        runs += [("english", {"prompt": EARLIER}), ("long", {"condition_on_prev_tokens": True})]
    for name, options in runs:
        case = {"audio": f"{name}.wav", **options}
        if "prompt" in options:
            options = {"prompt_ids": torch.tensor(tokenizer.get_prompt_ids(EARLIER))}
        segments = hear(model, samples(path.parent / f"speech/{name}.wav"), **options)["segments"]
        tokens = [int(token) for segment in segments[0] for token in segment["tokens"]]
        yield case | {"tokens": tokens, "text": tokenizer.decode(tokens, skip_special_tokens=True)}


def token_times(path: Path) -> Case:
    audio = samples(path.parent / "speech/english.wav")
    model, tokenizer = load(path), AutoTokenizer.from_pretrained(path)
    segments = hear(model, audio, return_token_timestamps=True)["segments"][0]
    pairs = [
        pair for it in segments for pair in zip(it["tokens"], it["token_timestamps"], strict=True)
    ]
    ends = [
        [tokenizer.decode([token]), round(float(time), 2)]
        for token, time in pairs
        if token < tokenizer.eos_token_id
    ]
    return {"audio": "english.wav", "ends": ends}


def tiny_cases(path: Path) -> Iterator[Case]:
    """One window, after a prompt so long that the text runs into a second page."""
    model, audio = load(path), samples(path.parent / "speech/english.wav")[: 3 * RATE]
    words = list(range(10, 30))
    options = {
        "language": "en",
        "prompt_ids": torch.tensor([model.generation_config.prev_sot_token_id, *words]),
        "force_unique_generate_call": True,
    }
    for beams in [1, 3]:
        tokens = hear(model, audio, num_beams=beams, **options)["sequences"][0].tolist()
        yield {
            "audio": "english.wav",
            "num_beams": beams,
            "prompt": " ".join(f"w{word}" for word in words),
            "tokens": tokens[len(words) + 4 :],
        }


def tiny_logprobs(path: Path) -> Iterator[Case]:
    """For the features and tokens that `portfire bench` compares devices on."""
    model = load(path)
    frames, bands = 2 * model.config.max_source_positions, model.config.num_mel_bins
    values = torch.arange(frames * bands) * 7919 % 1009 / 1009 - 0.5
    tokens = torch.arange(1, 7)[None]
    logits = model(values.reshape(frames, bands).T[None], decoder_input_ids=tokens).logits
    for row in logits[0, -2:].log_softmax(-1):
        best = row.topk(20)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        yield {"logprobs": [[token, round(logprob, 4)] for token, logprob in pairs]}


def features(data: Path) -> Iterator[Case]:
    """Every 211th value of the first window, counted frame by frame."""
    for bands, name in [(80, "english"), (128, "long")]:
        audio = samples(data / f"speech/{name}.wav")
        values = WhisperFeatureExtractor(bands)(audio, sampling_rate=RATE)["input_features"][0]
        picked = [round(float(value), 4) for value in values.T.flatten()[::211]]
        yield {"audio": f"{name}.wav", "bands": bands, "values": picked}


def load(path: Path) -> Any:
    return WhisperForConditionalGeneration.from_pretrained(path, dtype=torch.float32)


def main(data: Path) -> None:
    torch.set_grad_enabled(False)
    write(Path("log-mel"), features(data))
    write(data / "tiny-whisper", tiny_cases(data / "tiny-whisper"))
    write(Path("tiny-whisper-logprobs"), tiny_logprobs(data / "tiny-whisper"))
    write(Path("word-times"), [token_times(data / "whisper-base")])
    for name in ["whisper-tiny", "whisper-tiny.en", "whisper-base"]:
        write(Path(name.replace(".", "-")), real_cases(data / name))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

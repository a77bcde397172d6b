"""Translates 200 sentences with 4 beams, in the peers and in Portfire, turn by turn.

    python benches/translation.py PORTFIRE MODEL_FOLDER [cpu | cuda]

On the CPU the peer is CTranslate2, and both are in 8 bits. On a card all are in f16, and
transformers is a peer too. Each is loaded, and has one turn to warm up. Our words are checked
against those of transformers.
"""

import difflib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

RUNS, BEAMS, MOST_TOKENS = 3, 4, 96
KINDS, BATCHES = {"cpu": "int8", "cuda": "float16"}, {"cpu": 32, "cuda": 200}
MIN_AGREEMENT = 0.9
WHO = ["The teacher", "My neighbour", "A young doctor", "The new government", "Our oldest friend"]
WHAT = [
    "opened a small shop",
    "wrote a long letter",
    "bought two tickets",
    "repaired the old bridge",
]
MORE = ["last week", "in the middle of the city", "because the weather was bad", "with great care"]
MORE += ["although nobody had asked for it", "before the winter came", "for the children"]

Translate = Callable[[list[str]], list[str]]


def sentences() -> list[str]:
    draw = random.Random(1)
    parts = (
        [draw.choice(WHO), draw.choice(WHAT), *draw.sample(MORE, draw.randint(0, 5))]
        for _ in range(200)
    )
    return [f"translate English to German: {' '.join(own)}." for own in parts]


def ctranslate2(folder: str, device: str) -> Translate:
    from ctranslate2 import Translator
    from ctranslate2.converters import TransformersConverter

    tokenizer, kind = AutoTokenizer.from_pretrained(folder), KINDS[device]
    with tempfile.TemporaryDirectory() as converted:
        TransformersConverter(folder).convert(converted, quantization=kind, force=True)
        model = Translator(converted, device, compute_type=kind, intra_threads=os.cpu_count())

    def translate(texts: list[str]) -> list[str]:
        found = model.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts)["input_ids"]],
            beam_size=BEAMS,
            max_batch_size=BATCHES[device],
            max_decoding_length=MOST_TOKENS,
        )
        ids = [tokenizer.convert_tokens_to_ids(own.hypotheses[0]) for own in found]
        return list(tokenizer.batch_decode(ids, skip_special_tokens=True))

    return translate


def transformers(folder: str, device: str) -> Translate:
    tokenizer, batch = AutoTokenizer.from_pretrained(folder), BATCHES[device]
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype).to(device)

    def translate(texts: list[str]) -> list[str]:
        found: list[str] = []
        for first in range(0, len(texts), batch):
            inputs = tokenizer(texts[first : first + batch], padding=True, return_tensors="pt")
            ids = model.generate(**inputs.to(device), num_beams=BEAMS, max_new_tokens=MOST_TOKENS)
            found += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return found

    return translate


def portfire(command: str, folder: str, device: str) -> Translate:
    flags = f"translate --device {device} --beam-size {BEAMS} --max-tokens {MOST_TOKENS}".split()
    flags += ["--quant", "q8_0"] if device == "cpu" else []
    words, pipe = [command, *flags, "-m", folder], subprocess.PIPE
    process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True)

    def translate(texts: list[str]) -> list[str]:
        assert process.stdin and process.stdout
        print("\n".join(texts), file=process.stdin, flush=True)
        return [process.stdout.readline() for _ in texts]

    return translate


def timed(translate: Translate, texts: list[str]) -> float:
    start = time.perf_counter()
    translate(texts)
    return time.perf_counter() - start


def agreement(got: list[str], want: list[str]) -> float:
    ours, theirs = (" ".join(texts).split() for texts in [got, want])
    return difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio()


def main(command: str, folder: str, device: str = "cpu") -> None:
    texts, reference = sentences(), transformers(folder, device)
    engines = {"Portfire": portfire(command, folder, device)}
    engines |= {"CTranslate2": ctranslate2(folder, device)}
    engines |= {"transformers": reference} if device != "cpu" else {}
    want = reference(texts)
    shares = {name: agreement(translate(texts), want) for name, translate in engines.items()}
    if shares["Portfire"] < MIN_AGREEMENT:
        sys.exit(f"only {shares['Portfire']:.0%} of our words are those of transformers")
    runs = [[timed(translate, texts) for translate in engines.values()] for _ in range(RUNS)]
    medians = [statistics.median(own) for own in zip(*runs, strict=True)]
    print("| Engine | Seconds | Over ours | Words that are those of transformers |")
    for (name, share), seconds in zip(shares.items(), medians, strict=True):
        print(f"| {name} | {seconds:.3f} | {seconds / medians[0]:.2f} | {share:.0%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

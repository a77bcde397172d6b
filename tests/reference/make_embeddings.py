"""Records in expected/ what sentence-transformers computes, in f32, for each encoder."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

import seeded
from make_expected import LONG_TEXT, Case, write

MODES = ["mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens"]
TEXTS = {
    "sentence": "The cat sits on the mat.",
    "empty": "",
    "word": "Hello",
    "accents": "Où est le café préféré de Zoë, à São Paulo ou à Kraków ?",
    "scripts": "  Unaffable tokenizers: 你好, мир 🎉\tx86_64 [SEP] DON'T\n",
    # Longer than the 128 tokens to which the model's tokenizer.json cuts.
    "long": " ".join(LONG_TEXT.split()[:150]),
}


def rounded(vector: Any) -> list[float]:
    return [round(value, 5) for value in vector.tolist()]


def embed(model: Any, name: str, text: str) -> Case:
    tokens = model.tokenizer(text)["input_ids"]
    assert len(tokens) <= model.max_seq_length, f"{name} would be cut"
    return {"name": name, "text": text, "tokens": tokens, "embedding": rounded(model.encode(text))}


def tiny_cases(model: Any) -> Iterator[Case]:
    for name, length in [("long", 81), ("short", 5), ("middle", 34)]:
        text = " ".join(f"w{5 + number % 300}" for number in seeded.integers(name, length - 2))
        rows = model.encode(text, output_value="token_embeddings")
        pooled = {
            mode: Pooling(rows.shape[1], mode)({"token_embeddings": rows[None]}) for mode in MODES
        }
        by_mode = {mode: rounded(pooled[mode]["sentence_embedding"][0]) for mode in MODES}
        yield embed(model, name, text) | {"pooled": by_mode}


def main(data: Path) -> None:
    torch.set_grad_enabled(False)
    minilm = SentenceTransformer(str(data / "minilm"))
    write(data / "minilm", (embed(minilm, name, text) for name, text in TEXTS.items()))
    write(data / "tiny-bert", tiny_cases(SentenceTransformer(str(data / "tiny-bert"))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

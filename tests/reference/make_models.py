"""Fills a new folder with the test models. Run by scripts/test-data."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

import tiny
import to_gguf
import twin

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOLLM2_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]

BLOCK_TYPES = ["f32", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k"]


def quantize(f16: Path, kind: str, *options: str) -> None:
    output = f16.with_name(f16.name.replace("f16", kind))
    run = subprocess.run(["llama-quantize", *options, f16, output, kind], capture_output=True)
    if run.returncode != 0:
        sys.stderr.buffer.write(run.stderr)
        sys.exit(f"llama-quantize could not make {output.name}")


def make_smollm2(data: Path) -> None:
    snapshot = snapshot_download(SMOLLM2, revision=SMOLLM2_REVISION, allow_patterns=SMOLLM2_FILES)
    # A copy, so that the data outlives the hub cache and is the same whatever else that holds.
    (data / "smollm2").mkdir()
    for pattern in SMOLLM2_FILES:
        for file in Path(snapshot).glob(pattern):
            shutil.copyfile(file, data / "smollm2" / file.name)

    f16 = data / "smollm2-f16.gguf"
    to_gguf.convert(data / "smollm2", f16)
    for kind in ["q8_0", "q4_0", "q4_k_m"]:
        quantize(f16, kind)


def make_tiny(data: Path) -> None:
    for model in tiny.MODELS:
        tiny.write(model, data / model.name)
    to_gguf.convert(data / "tiny-llama3", data / "tiny-llama3.gguf")

    f16 = data / "tiny-wide-f16.gguf"
    to_gguf.convert(data / "tiny-wide", f16)
    for kind in BLOCK_TYPES:
        # Without --pure the head and some layers would get a finer type, as they do in q4_k_m.
        quantize(f16, kind, "--pure")
    quantize(f16, "q4_k_m")

    config = json.loads((data / "tiny-wide" / "config.json").read_bytes())
    for file in data.glob("tiny-wide-*.gguf"):
        twin.write(file, config, data / f"{file.stem}-twin")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    make_smollm2(folder)
    make_tiny(folder)

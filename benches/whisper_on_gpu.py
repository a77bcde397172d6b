"""Times Whisper large-v3's shapes, with random weights, in transformers (f16) and in Portfire.

    python benches/whisper_on_gpu.py target/release/portfire

Needs a CUDA card, torch and transformers. `portfire bench` checks its logits against the CPU's.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

TOKENS, RUNS = 64, 5
LARGE_V3 = WhisperConfig(
    vocab_size=51866,
    num_mel_bins=128,
    d_model=1280,
    encoder_layers=32,
    encoder_attention_heads=20,
    encoder_ffn_dim=5120,
    decoder_layers=32,
    decoder_attention_heads=20,
    decoder_ffn_dim=5120,
)


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + RUNS):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def time_transformers(model: Any) -> list[float]:
    features = torch.rand(1, LARGE_V3.num_mel_bins, 3000, device="cuda").half() - 0.5
    audio = model.model.encoder(features)
    first = torch.ones(1, 1, dtype=torch.long, device="cuda")

    def step(token: Any, cache: Any) -> tuple[Any, Any]:
        out = model(encoder_outputs=audio, decoder_input_ids=token, past_key_values=cache)
        return out.logits.argmax(-1), out.past_key_values

    def decode() -> None:
        state = (first, None)
        for _ in range(TOKENS):
            state = step(*state)

    # transformers makes the keys of cross-attention in its first step, which is left out here.
    # Portfire's time for the encoder includes them.
    keys = milliseconds(lambda: step(first, None))
    encoder = milliseconds(lambda: model.model.encoder(features))
    return [encoder, (milliseconds(decode) - keys) / (TOKENS - 1)]


def time_portfire(portfire: str, folder: str) -> list[float]:
    flags = f"bench --devices cuda --json --decode {TOKENS} --runs {RUNS} -m".split()
    output = subprocess.run([portfire, *flags, folder], stdout=subprocess.PIPE, check=True).stdout
    encode, decode = json.loads(output)
    return [
        1000 * encode["tokens"] / encode["tokens_per_second"],
        1000 / decode["tokens_per_second"],
    ]


def main(portfire: str) -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WhisperForConditionalGeneration(LARGE_V3).half().eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        theirs, ours = time_transformers(model), time_portfire(portfire, folder)
    print(torch.cuda.get_device_name())
    for name, peer, own in zip(["encoder", "decoder step"], theirs, ours, strict=True):
        print(f"{name}: transformers {peer:.2f} ms, Portfire {own:.2f} ms, {peer / own:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1])

"""Decode with experts in host memory, at several spreads of routing. This alters the file.

    portfire bench --synthetic qwen3.5-35b-a3b:q4_k_m --keep . --devices cuda --no-check
    python benches/offload.py FILE.gguf portfire serve --gpu-memory 8GiB

Random layers send every token to the same few experts. So the embeddings are made large enough to
decide the routing, and replies are drawn evenly from a few tokens, or from all. The fewer, the more
often their experts are on the card.
"""

import json
import re
import sys
import time
import urllib.request

import gguf
import numpy as np
from speculation import serve

TOKENS = 256
# Of a Q4_K block: about 4,000 times what it was.
SCALES = [0.3, 2.25]


def enlarge_embeddings(path: str) -> None:
    table = next(own for own in gguf.GGUFReader(path, "r+").tensors if "token_embd" in own.name)
    assert table.tensor_type == gguf.GGMLQuantizationType.Q4_K
    scales = table.data.reshape(-1, 144)[:, :4].view(np.float16)
    scales[:] = np.copysign(np.array(SCALES, np.float16), scales)


def counts(url: str) -> list[int]:
    with urllib.request.urlopen(f"{url}/metrics") as metrics:
        found = re.findall(r"offloaded_experts_total{.*} (\d+)", metrics.read().decode())
    return [int(count) for count in found]


def decode(url: str, choices: int) -> tuple[float, float]:
    """Tokens a second, and the hit rate. With no `choices`, any token may come."""
    body = {"prompt": [5], "max_tokens": TOKENS, "ignore_eos": True, "temperature": 2, "top_p": 1}
    body["logit_bias"] = {str(1000 + token): 100 for token in range(choices)}
    before, start = counts(url), time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == TOKENS
    seconds = time.monotonic() - start
    hits, misses = (now - then for now, then in zip(counts(url), before, strict=True))
    return TOKENS / seconds, hits / (hits + misses)


def main(path: str, *command: str) -> None:
    enlarge_embeddings(path)
    flags = ["--speculate=off", "--parallel=1", "--context=2048", "--cache-tokens=2048"]
    with serve([*command, "-m", path, *flags]) as url:
        decode(url, 0)
        print("| Drawn from | Hits | Tokens a second |")
        for choices in [0, 32, 20, 14]:
            rate, hits = decode(url, choices)
            print(f"| {choices or 'All'} | {hits:.0%} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

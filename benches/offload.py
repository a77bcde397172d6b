"""Decode with experts in host memory, where routing is spread. This alters the file.

    portfire bench --synthetic qwen3.5-35b-a3b:q4_k_m --keep . --devices cuda --no-check
    python benches/offload.py FILE.gguf 32 portfire serve --gpu-memory 8GiB

Random layers send every token to the same few experts. So the embeddings are made large enough to
decide the routing, and only so many of them different. The fewer, the more often their experts are
on the card. Replies are drawn from the whole vocabulary.
"""

import json
import re
import sys
import time
import urllib.request

import gguf
import numpy as np
from speculation import serve

TOKENS, RUNS = 256, 3
# Of a Q4_K block: about 4,000 times what it was.
SCALES = [0.3, 2.25]


def spread_routing(path: str, different: int) -> None:
    table = next(own for own in gguf.GGUFReader(path, "r+").tensors if "token_embd" in own.name)
    assert table.tensor_type == gguf.GGMLQuantizationType.Q4_K
    rows = table.data
    rows[:] = np.resize(rows[:different], rows.shape)
    scales = rows.reshape(-1, 144)[:, :4].view(np.float16)
    scales[:] = np.copysign(np.array(SCALES, np.float16), scales)


def counts(url: str) -> list[int]:
    with urllib.request.urlopen(f"{url}/metrics") as metrics:
        found = re.findall(r"offloaded_experts_total{.*} (\d+)", metrics.read().decode())
    return [int(count) for count in found]


def decode(url: str) -> tuple[float, float]:
    """Tokens a second, and the hit rate."""
    body = {"prompt": [5], "max_tokens": TOKENS, "ignore_eos": True, "temperature": 2, "top_p": 1}
    before, start = counts(url), time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == TOKENS
    seconds = time.monotonic() - start
    hits, misses = (now - then for now, then in zip(counts(url), before, strict=True))
    return TOKENS / seconds, hits / (hits + misses)


def main(path: str, different: str, *command: str) -> None:
    spread_routing(path, int(different))
    flags = ["--speculate=off", "--parallel=1", "--context=2048", "--cache-tokens=2048"]
    with serve([*command, "-m", path, *flags]) as url:
        decode(url)
        rate, hits = sorted(decode(url) for _ in range(RUNS))[RUNS // 2]
        print(f"{rate:.0f} tokens a second, with {hits:.0%} hits")


if __name__ == "__main__":
    main(*sys.argv[1:])

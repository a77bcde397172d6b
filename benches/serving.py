"""What a schema and a penalty cost a request and its neighbour, and what the host's cache saves.

python benches/serving.py portfire serve -m MODEL --device cuda
"""

import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from speculation import ask, serve

RUNS, TOKENS, LONG = 5, 200, 8000
PROMPT = "List fifty cities as JSON, each with its name and its population."
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "population": {"type": "integer"}},
    "required": ["name", "population"],
}
KINDS: dict[str, dict[str, object]] = {
    "Plain": {"ignore_eos": True},
    "With a schema": {"json_schema": {"type": "array", "items": CITY, "minItems": 50}},
    "With a penalty": {"ignore_eos": True, "frequency_penalty": 0.5},
}


def rate(url: str, kind: str) -> float:
    reply = ask(url, PROMPT, {"max_tokens": TOKENS, **KINDS[kind]})
    assert reply.tokens == TOKENS - 1, reply
    assert "json_schema" not in KINDS[kind] or reply.text.lstrip().startswith("["), reply
    return reply.tokens / reply.seconds


def alone_and_beside(url: str, kind: str) -> tuple[float, float]:
    with ThreadPoolExecutor(2) as pool:
        return rate(url, kind), list(pool.map(rate, [url] * 2, [kind, "Plain"]))[1]


def first_token(url: str, seed: int) -> tuple[float, int]:
    """Seconds after a long prompt, and how many of its tokens were cached."""
    body = {"prompt": [100 + seed + at % 199 for at in range(LONG)], "max_tokens": 1}
    start = time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        cached = json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.monotonic() - start, cached


def main(*command: str) -> None:
    with serve([*command, "--speculate=off", "--context=8192", "--cache-tokens=8192"]) as url:
        runs = [[alone_and_beside(url, kind) for kind in KINDS] for _ in range(1 + RUNS)][1:]
        print("| Request | Tokens a second | Those of a plain one beside it |")
        for kind, own in zip(KINDS, zip(*runs, strict=True), strict=True):
            alone, beside = map(statistics.median, zip(*own, strict=True))
            print(f"| {kind} | {alone:.0f} | {beside:.0f} |")
        # The card has room for one of these at a time.
        *_, (fresh, none), (parked, cached) = (first_token(url, seed) for seed in [0, 1, 2, 1])
        assert none == 0 and cached > 0.99 * LONG, (none, cached)
        print(f"{LONG} tokens take {fresh:.3f} s afresh, and {parked:.3f} s from host memory")


if __name__ == "__main__":
    main(*sys.argv[1:])

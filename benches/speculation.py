"""Times servers that guess against one that does not, on the same prompts in turn.

    python benches/speculation.py --draft DRAFT -- portfire serve -m MODEL --device cpu

A lone client's rate is from its first token to its last. That of many is over the whole run.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from speculation_prompts import CHATS, EDITS

CLIENTS = 32
ROUNDS = 3


@dataclass
class Reply:
    text: str = ""
    tokens: int = 0
    seconds: float = 0


@contextmanager
def serve(command: list[str]) -> Iterator[str]:
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        addresses = (re.search(r"listening on (\S+)", line) for line in server.stderr)
        found = next(filter(None, addresses), None) or sys.exit(f"{command} did not start")
        reader = threading.Thread(target=server.stderr.read)
        reader.start()
        try:
            yield found[1]
        finally:
            server.kill()
            reader.join()


def ask(url: str, prompt: str, fields: dict[str, object]) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    reply, start = Reply(), None
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as stream:
        for chunk in (json.loads(line[6:]) for line in stream if line.startswith(b"data: {")):
            start = start or time.monotonic()
            reply.text += "".join(own["delta"].get("content", "") for own in chunk["choices"])
            if chunk["usage"]:
                reply.tokens = chunk["usage"]["completion_tokens"] - 1
                reply.seconds = time.monotonic() - start
    assert reply.text, prompt
    return reply


def together(url: str, turn: int) -> Reply:
    prompts = [CHATS[(turn + client) % len(CHATS)] for client in range(CLIENTS)]
    start = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(lambda prompt: ask(url, prompt, {"max_tokens": 96}), prompts))
    return Reply("", sum(reply.tokens + 1 for reply in replies), time.monotonic() - start)


def guesses(url: str) -> list[int]:
    with urllib.request.urlopen(f"{url}/metrics") as metrics:
        counts = dict(re.findall(r'guesses_total{kind="(\w+)".*} (\d+)', metrics.read().decode()))
    return [int(counts[kind]) for kind in ["accepted", "proposed"]]


def row(name: str, urls: list[str], prompts: list[str], fields: dict[str, object]) -> None:
    before, pairs = guesses(urls[1]), []
    for turn, prompt in enumerate(prompts):
        order = urls if turn % 2 else urls[::-1]
        own = {url: ask(url, prompt, fields) if fields else together(url, turn) for url in order}
        pairs.append([own[url] for url in urls])
    plain, guessing = (
        sum(reply.tokens for reply in replies) / sum(reply.seconds for reply in replies)
        for replies in zip(*pairs, strict=True)
    )
    right, made = (now - then for now, then in zip(guesses(urls[1]), before, strict=True))
    same = sum(first.text == second.text for first, second in pairs)
    is_greedy = fields.get("temperature") == 0
    cells = [name, f"{plain:.1f}", f"{guessing:.1f}", f"{guessing / plain:.2f}"]
    cells += [f"{right} of {made}", f"{same} of {len(pairs)}" if is_greedy else ""]
    print("|", " | ".join(cells), "|", flush=True)
    if is_greedy and same < len(pairs) / 2:
        sys.exit("near ties cannot have changed so many greedy replies")


def main(options: argparse.Namespace) -> None:
    greedy: dict[str, object] = {"temperature": 0, "max_tokens": 160}
    usual: dict[str, object] = {"max_tokens": 96}
    print("| Work | Off | On | Ratio | Guesses that were right | Same text |")
    with ExitStack() as servers:
        plain, guessing = (
            servers.enter_context(serve([*options.command, "--speculate", mode]))
            for mode in ["off", "auto"]
        )
        row("Editing, greedy", [plain, guessing], EDITS, greedy)
        row("Chat", [plain, guessing], CHATS, usual)
        row(f"{CLIENTS} clients", [plain, guessing], [""] * ROUNDS, {})
        if options.draft:
            drafting = servers.enter_context(serve([*options.command, "--draft", options.draft]))
            row("Chat, with the draft", [plain, drafting], CHATS, usual)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", help="a small model with the same vocabulary")
    parser.add_argument("command", nargs="+", help="what starts the server")
    main(parser.parse_args())

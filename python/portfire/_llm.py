"""Language models."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict, Unpack, overload

from portfire import _native
from portfire._calls import Quant, StrPath, result, strings


class Sampling(TypedDict, total=False):
    """The keywords of `generate` and `chat`. What is left out comes from the model."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


@dataclass(frozen=True)
class Completion:
    """A reply. Its finish reason is `length` if `max_tokens` or the context cut it short."""

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]


class Llm:
    """A language model: a hub name, `name:Q4_K_M`, a folder or a `.gguf` file.

    The options are those of `portfire serve`, with `gpu_memory` in bytes. `parallel` prompts of a
    list run at once, and share a cache of `cache_tokens`, which is at least one context.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        device: str = "auto",
        quant: Quant | None = None,
        gpu_memory: int | None = None,
        context: int | None = None,
        kv_cache: Literal["f16", "q8_0"] = "f16",
        chat_template: StrPath | None = None,
        thinking: bool | None = None,
        parallel: int = 8,
        cache_tokens: int = 16384,
    ) -> None:
        options = {
            "device": device,
            "quant": quant,
            "gpu_memory": gpu_memory,
            "context": context,
            "kv_cache": kv_cache,
            "chat_template": None if chat_template is None else os.fspath(chat_template),
            "thinking": thinking,
            "parallel": parallel,
            "cache_tokens": cache_tokens,
        }
        self._model = _native.Llm(os.fspath(model), options)

    @property
    def device(self) -> str:
        """What runs the model, such as `cpu` or `hip:0`."""
        return self._model.device

    # A str is a sequence of them, which is why it comes first.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str, *, stream: Literal[False] = False, **sampling: Unpack[Sampling]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: str, *, stream: Literal[True], **sampling: Unpack[Sampling]
    ) -> Iterator[str]: ...
    @overload
    def generate(
        self, prompt: Sequence[str], *, stream: Literal[False] = False, **sampling: Unpack[Sampling]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: str | Sequence[str], *, stream: bool = False, **sampling: Unpack[Sampling]
    ) -> Completion | Iterator[str] | list[Completion]:
        """Continues raw text, or each of a list as one batch. With `stream`, yields the text."""
        if not isinstance(prompt, str):
            if stream:
                raise ValueError("a list of prompts cannot be streamed")
            return _completions(self._model.generate(strings(prompt, "a prompt"), sampling))
        job = self._model.generate([prompt], sampling)
        return self._pieces(job, trim="") if stream else _completions(job)[0]

    @overload
    def chat(
        self,
        messages: Iterable[Mapping[str, str]],
        *,
        stream: Literal[False] = False,
        **sampling: Unpack[Sampling],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Iterable[Mapping[str, str]],
        *,
        stream: Literal[True],
        **sampling: Unpack[Sampling],
    ) -> Iterator[str]: ...
    def chat(
        self,
        messages: Iterable[Mapping[str, str]],
        *,
        stream: bool = False,
        **sampling: Unpack[Sampling],
    ) -> Completion | Iterator[str]:
        """Answers messages, each with a `role` and a `content`. With `stream`, yields the text."""
        turns = [_turn(message) for message in messages]
        if not turns:
            raise ValueError("there are no messages")
        job = self._model.generate([turns], sampling)
        # After Llama 2's `[/INST]`, the first token brings a space that is no part of the reply.
        if stream:
            return self._pieces(job, trim=" ")
        [reply] = _completions(job)
        return replace(reply, text=reply.text.lstrip(" "))

    def _pieces(self, job: _native.Job, trim: str) -> Iterator[str]:
        """As a method, it keeps the model alive."""
        try:
            while isinstance(piece := job.next(), str):
                if piece := piece.lstrip(trim):
                    trim = ""
                    yield piece
        finally:
            job.cancel()


def _turn(message: Mapping[str, str]) -> tuple[str, str]:
    if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
        raise TypeError("a message must be a dict with just the keys 'role' and 'content'")
    role, content = strings([message["role"], message["content"]], "a message's role or content")
    return role, content


def _completions(job: _native.Job) -> list[Completion]:
    return [Completion(**reply) for reply in json.loads(result(job))]

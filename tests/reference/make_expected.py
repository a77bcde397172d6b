"""Records in expected/ what transformers computes, in f32, for each model in the data folder."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import seeded

HERE = Path(__file__).parent
TOP = 5
# A tiny model's best token leads by this much at each step, so rounding cannot change its path.
LEAD = 0.15

TEXTS = {
    "question": {"chat": "What is the capital of France?"},
    "accents": {"chat": "Où est le café préféré de Zoë, à São Paulo ou à Kraków ?"},
    "emoji": {"chat": "I passed my exam 🎉🥳 Reply with some emoji! 👩‍🔬❤️"},
    "code": {"chat": "Explain this:\n```python\ndef f(xs):\n\treturn [x**2 for x in xs[:10]]\n```"},
    "long": {"chat": (HERE / "long_prompt.txt").read_text(encoding="utf-8").strip()},
    "raw": {"prompt": "In 1969, the first people to walk on the Moon"},
}

Case = dict[str, Any]


def load(path: Path, **options: Any) -> Any:
    if path.suffix == ".gguf":
        options["gguf_file"] = path.name
        # transformers skips rope_freqs, so the scaling has to come from the source's config.
        if path.stem == "tiny-llama3":
            options["config"] = transformers.AutoConfig.from_pretrained(path.with_suffix(""))
        path = path.parent
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", **options
    )


def greedy(model: Any, prompt: list[int], steps: int, stop: int | None = None) -> Case:
    tokens: list[int] = []
    logprobs = []
    new, cache = prompt, None
    while len(tokens) < steps and stop not in tokens:
        output = model(torch.tensor([new]), past_key_values=cache, use_cache=True)
        values, ids = output.logits[0, -1].log_softmax(-1).topk(TOP)
        logprobs.append([[int(i), round(float(v), 4)] for i, v in zip(ids, values, strict=True)])
        tokens.append(int(ids[0]))
        new, cache = tokens[-1:], output.past_key_values
    return {"prompt_tokens": prompt, "tokens": tokens, "logprobs": logprobs}


def smollm2_cases(path: Path) -> Iterator[Case]:
    model = load(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent / "smollm2")
    for name, text in TEXTS.items():
        if "chat" in text:
            turn = {"role": "user", "content": text["chat"]}
            encoded = tokenizer.apply_chat_template([turn], add_generation_prompt=True)
        else:
            encoded = tokenizer(text["prompt"])
        reply = greedy(model, encoded["input_ids"], 24, tokenizer.eos_token_id)
        yield {"name": name, **text, **reply}


def tiny_cases(path: Path) -> Iterator[Case]:
    model = load(path)
    for name, length in [("long", 81), ("short", 5)]:
        for attempt in itertools.count():
            prompt = seeded.integers(f"{name}/{attempt}", length) % model.config.vocab_size
            reply = greedy(model, prompt.tolist(), 8)
            decisive = all(top[0][1] - top[1][1] >= LEAD for top in reply["logprobs"])
            varied = len(set(reply["tokens"])) >= 6
            if decisive and varied and model.config.eos_token_id not in reply["tokens"]:
                yield {"name": name, **reply}
                break


def expected_file(model: Path) -> Path:
    shares_name = model.is_file() and model.with_suffix("").is_dir()
    return HERE / "expected" / f"{model.stem}{'-gguf' if shares_name else ''}.json"


def main(data: Path) -> None:
    torch.set_grad_enabled(False)
    for path in sorted(data.glob("[!.]*")):
        if path.name.endswith("-twin"):
            continue
        cases = tiny_cases(path) if path.name.startswith("tiny") else smollm2_cases(path)
        lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
        header = f'"model": "{path.name}", "transformers": "{transformers.__version__}"'
        text = f'{{{header}, "cases": [\n{lines}\n]}}\n'
        expected_file(path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Checks that the tiny models' expected values expose a missing feature and forgive f16."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from make_expected import expected_file, load

TOLERANCE = 0.04


def unscaled(theta: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


WRONG_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "tiny-llama3": [unscaled(5000.0)],
    "tiny-mistral": [{"sliding_window": size} for size in (None, 23, 25)] + [unscaled(10000.0)],
    "tiny-llama2": [unscaled(10000.0), {"rms_norm_eps": 1e-5}],
    "tiny-wide": [unscaled(10000.0)],
}


def broken(path: Path) -> Iterator[tuple[str, Any]]:
    for settings in WRONG_SETTINGS[path.name]:
        yield str(settings), load(path, **settings)
    for name, _ in load(path).named_parameters():
        if name.endswith(("bias", "norm.weight")):
            model = load(path)
            model.get_parameter(name).fill_(0 if name.endswith("bias") else 1)
            yield f"no {name}", model


def error(model: Any, cases: list[dict[str, Any]]) -> float:
    """The largest difference from a recorded log-probability, along the recorded tokens."""
    worst = 0.0
    for case in cases:
        logits = model(torch.tensor([case["prompt_tokens"] + case["tokens"][:-1]])).logits
        rows = logits[0, -len(case["tokens"]) :].float().log_softmax(-1)
        for row, top in zip(rows, case["logprobs"], strict=True):
            worst = max(worst, *(abs(float(row[token]) - logprob) for token, logprob in top))
    return worst


def main(data: Path) -> None:
    torch.set_grad_enabled(False)
    passed = True
    for name in WRONG_SETTINGS:
        cases = json.loads(expected_file(data / name).read_bytes())["cases"]
        rounding = error(load(data / name).half(), cases)
        print(f"{name}  {rounding:.3f}  everything in f16")
        passed &= rounding < TOLERANCE / 2
        for fault, model in broken(data / name):
            moved = error(model, cases)
            print(f"{name}  {moved:.3f}  {fault}")
            passed &= moved > TOLERANCE * 2
    if not passed:
        sys.exit(f"f16 must stay under {TOLERANCE / 2}, and each fault must pass {TOLERANCE * 2}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

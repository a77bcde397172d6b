"""Checks that the tiny models' expected values expose a missing feature and forgive f16.

Names after the data folder choose among the models.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from make_expected import expected_file, has_longrope, load

TOLERANCE = 0.04
F16_MAX = 65504


def unscaled(theta: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


def gemma_rope(local: float, theta: float, factor: float, local_factor: float = 1) -> Any:
    scaled = {"sliding_attention": (local, local_factor), "full_attention": (theta, factor)}
    return {
        "rope_parameters": {
            kind: {"rope_type": "linear", "rope_theta": base, "factor": float(by)}
            for kind, (base, by) in scaled.items()
        }
    }


def windows(size: int, layers: int) -> list[dict[str, Any]]:
    none = {"layer_types": ["full_attention"] * layers}
    everywhere = {"layer_types": ["sliding_attention"] * layers}
    return [none, everywhere, {"sliding_window": size - 1}, {"sliding_window": size + 1}]


WRONG_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "tiny-llama3": [unscaled(5000.0)],
    "tiny-mistral": [{"sliding_window": size} for size in (None, 23, 25)] + [unscaled(10000.0)],
    "tiny-llama2": [unscaled(10000.0), {"rms_norm_eps": 1e-5}],
    "tiny-wide": [unscaled(10000.0)],
    "tiny-gemma3": [
        *windows(24, 3),
        gemma_rope(500, 50000, 1),
        gemma_rope(500, 50000, 8, local_factor=8),
        gemma_rope(50000, 50000, 8),
        gemma_rope(500, 500, 8),
        {"query_pre_attn_scalar": 256},
        {"final_logit_softcapping": None},
    ],
    "tiny-gemma3-multimodal": [
        {"text_config": settings}
        for settings in [*windows(24, 6), gemma_rope(1e4, 1e6, 1), gemma_rope(1e4, 1e4, 8)]
    ],
    "tiny-gemma3-huge": [*windows(24, 2), gemma_rope(1e4, 1e6, 1)],
    "tiny-qwen2": [*windows(24, 2), unscaled(1000.0)],
    "tiny-qwen3": [unscaled(10000.0)],
    "tiny-phi3": [{"sliding_window": size} for size in (None, 47, 49)]
    + [{"original_max_position_embeddings": length} for length in (79, 81)],
    "tiny-olmo2": [unscaled(10000.0)],
    "tiny-lfm2": [unscaled(1e6)],
}
# Each changes some of the model's rotary settings, and keeps the others.
WRONG_ROPE: dict[str, list[dict[str, Any]]] = {
    "tiny-qwen2": [{"attention_factor": 1.0}, {"truncate": False}, {"beta_fast": 8}],
    "tiny-phi3": [
        {"attention_factor": 1.0},
        {"short_factor": [1.0] * 36},
        {"long_factor": [1.0] * 36},
    ],
}


def broken(path: Path) -> Iterator[tuple[str, Any]]:
    for settings in WRONG_SETTINGS[path.name]:
        yield str(settings), load(path, **settings)
    for changes in WRONG_ROPE.get(path.name, []):
        rope = load(path).config.rope_parameters | changes
        yield str(changes), load(path, rope_parameters=rope)
    yield from without_each_weight(load(path), norm=0 if "gemma" in path.name else 1)


def without_each_weight(model: Any, norm: int) -> Iterator[tuple[str, Any]]:
    """`norm` is the weight with which a norm changes nothing."""
    for name, weight in model.named_parameters():
        # Without RoPE, a bias on the keys moves all of a query's scores alike.
        unseen = any(part in name for part in ("vision", "multi_modal", "pooler", ".key.bias"))
        if name.lower().endswith(("bias", "norm.weight", "type_embeddings.weight")) and not unseen:
            kept = weight.clone()
            weight.fill_(norm if name.lower().endswith("norm.weight") else 0)
            yield f"no {name}", model
            weight.copy_(kept)


def logits(model: Any, case: dict[str, Any]) -> Any:
    """The row that chose each token of the reply."""
    tokens, steps = case["prompt_tokens"] + case["tokens"], len(case["tokens"])
    if not has_longrope(model):
        return model(torch.tensor([tokens[:-1]])).logits[0, -steps:]
    rows = [model(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(-steps, 0)]
    return torch.stack(rows)


def error(model: Any, cases: list[dict[str, Any]]) -> float:
    """The largest difference from a recorded value: an embedding, or the log-probabilities."""
    differences = []
    for case in cases:
        if "embedding" in case:
            first_row = model(torch.tensor([case["tokens"]])).last_hidden_state[0, 0]
            differences += (first_row - torch.tensor(case["embedding"])).tolist()
            continue
        rows = logits(model, case).float().log_softmax(-1)
        for row, top in zip(rows, case["logprobs"], strict=True):
            differences += [float(row[token]) - logprob for token, logprob in top]
    return float(torch.tensor(differences).abs().nan_to_num(torch.inf).max())


def overflows(path: Path, cases: list[dict[str, Any]]) -> bool:
    """Whether the residual stream and the MLP's product pass f16's range, and no weight does."""
    model = load(path)
    peaks = {"weights": max(float(weight.abs().max()) for weight in model.parameters())}
    layer = model.model.layers[-1]
    for name, module in [("residual stream", layer), ("MLP product", layer.mlp.down_proj)]:
        module.register_forward_pre_hook(
            lambda _, inputs, name=name: peaks.update({name: float(inputs[0].abs().max())})
        )
    logits(model, cases[0])
    print(f"{path.name}  largest values: {peaks}")
    return peaks.pop("weights") < F16_MAX < min(peaks.values())


def check(path: Path) -> bool:
    cases = json.loads(expected_file(path).read_bytes())["cases"]
    if path.name == "tiny-bert":
        model = transformers.AutoModel.from_pretrained(path)
        faults = without_each_weight(transformers.AutoModel.from_pretrained(path), norm=1)
    else:
        model, faults = load(path), broken(path)
    if path.name.endswith("huge"):
        passed = overflows(path, cases)
    else:
        rounding = error(model.half(), cases)
        print(f"{path.name}  {rounding:.3f}  everything in f16")
        passed = rounding < TOLERANCE / 2
    for fault, model in faults:
        moved = error(model, cases)
        print(f"{path.name}  {moved:.3f}  {fault}")
        passed &= moved > TOLERANCE * 2
    return passed


def main(data: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    if failed := [name for name in names if not check(data / name)]:
        limits = f"f16 must stay under {TOLERANCE / 2}, and each fault must pass {TOLERANCE * 2}"
        sys.exit(f"{', '.join(failed)}: {limits}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or [*WRONG_SETTINGS, "tiny-bert"])

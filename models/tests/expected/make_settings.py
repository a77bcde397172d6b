"""Records in settings.json the RoPE and the windows that transformers gives each config,
and in defaults.json what it assumes for each family.

Needs the environment of tests/reference/README.md, under "Regenerating".
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

SHAPE = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
}
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = BANDS | {"original_max_position_embeddings": 256}
MISTRAL = {"model_type": "mistral"}
QWEN = {"model_type": "qwen2", "num_key_value_heads": 8, "sliding_window": 7}
ALTERNATE = ["sliding_attention", "full_attention", "sliding_attention"]
GEMMA = {"model_type": "gemma3_text", "sliding_window": 7, "num_hidden_layers": 7}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
YARN_OPTIONS: list[dict[str, object]] = [
    {},
    {"factor": None},
    {"factor": 0.5},
    {"truncate": False},
    {"attention_factor": 0.9},
    {"beta_fast": 4, "beta_slow": 0.25},
    {"beta_fast": 0, "mscale": 0, "mscale_all_dim": 2},
    {"beta_fast": 2, "beta_slow": 2, "truncate": False},
    {"mscale": 0.7, "mscale_all_dim": 2},
    {"rope_theta": 2.0},
]
PHI = {"model_type": "phi3", "hidden_size": 128}
ORIGINAL = {"original_max_position_embeddings": 64}


def longrope(name: str = "longrope", pairs: int = 8, **more: float) -> dict[str, Any]:
    short, long = [1 + i / 8 for i in range(pairs)], [2.0 + i for i in range(pairs)]
    return {"rope_scaling": {"type": name, "short_factor": short, "long_factor": long, **more}}


CASES: list[dict[str, Any]] = [
    {},
    {"rope_theta": 500000, "rope_scaling": None},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    {"rope_theta": 1.0, "rope_parameters": {"rope_theta": 500000.0}},
    {"rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "partial_rotary_factor": 1.0},
    {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}},
    {"rope_theta": 5000.0, "rope_scaling": LLAMA3},
    {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0}},
    {"rope_scaling": BANDS},
    MISTRAL,
    MISTRAL | {"sliding_window": None},
    MISTRAL | {"sliding_window": 24},
    MISTRAL | {"sliding_window": 24, "layer_types": ALTERNATE},
    QWEN | {"use_sliding_window": False, "max_window_layers": 1},
    QWEN | {"use_sliding_window": True, "max_window_layers": 1},
    QWEN | {"max_window_layers": 1},
    QWEN | {"use_sliding_window": True, "num_hidden_layers": 30},
    QWEN | {"use_sliding_window": True, "layer_types": ALTERNATE, "sliding_window_pattern": 3},
    {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2},
    {"rope_scaling": LLAMA3} | ORIGINAL,
    *(QWEN | {"rope_scaling": YARN | options} for options in YARN_OPTIONS),
    QWEN | {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    GEMMA,
    GEMMA | {"sliding_window_pattern": 2, "use_sliding_window": False},
    GEMMA | {"sliding_window_pattern": 1, "rope_theta": 300.0},
    GEMMA | {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "rope_scaling": LINEAR},
    GEMMA | {"rope_scaling": YARN | {"truncate": False}},
    GEMMA | {"rope_theta": 300.0, "rope_parameters": {"sliding_attention": LINEAR}},
    {
        "model_type": "gemma3_text",
        "layer_types": ALTERNATE,
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
    },
    PHI,
    PHI | {"sliding_window": 7, "use_sliding_window": False, "max_window_layers": 1},
    PHI | {"partial_rotary_factor": 0.75},
    PHI | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.45}},
    PHI | ORIGINAL | longrope(),
    PHI | ORIGINAL | longrope("su", original_max_position_embeddings=64),
    PHI | ORIGINAL | longrope("yarn"),
    PHI | ORIGINAL | longrope(factor=32.0),
    PHI | ORIGINAL | longrope(attention_factor=1.5),
    PHI | ORIGINAL | longrope(pairs=6) | {"partial_rotary_factor": 0.75},
    PHI | longrope(original_max_position_embeddings=64),
]
# Each family's config with nothing in it, and the keys for which model files need its defaults.
DECODER = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
DECODER += " max_position_embeddings"
GATED = f"{DECODER} num_key_value_heads rms_norm_eps tie_word_embeddings eos_token_id"
DEFAULTS = {
    "gemma3": f"{GATED} head_dim hidden_activation query_pre_attn_scalar attention_bias",
    "qwen2": f"{GATED} hidden_act",
    "qwen3": f"{GATED} hidden_act head_dim attention_bias",
    "phi3": f"{GATED} hidden_act",
    "bert": f"{DECODER} hidden_act layer_norm_eps type_vocab_size",
    "gpt2": "vocab_size n_embd n_layer n_head n_positions max_position_embeddings hidden_size"
    " activation_function layer_norm_epsilon tie_word_embeddings eos_token_id",
}


def rotary(model: torch.nn.Module, layer: int) -> dict[str, Any]:
    module, config = model.rotary_emb, model.config
    prefix = f"{config.layer_types[layer]}_" if config.model_type == "gemma3_text" else ""

    def frequencies() -> list[float]:
        return [float(f"{value:.8g}") for value in getattr(module, f"{prefix}inv_freq").tolist()]

    found = {"frequencies": frequencies(), "factor": getattr(module, f"{prefix}attention_scaling")}
    if module.rope_type == "longrope":
        length = config.rope_parameters["original_max_position_embeddings"]
        module(torch.zeros(1), torch.tensor([[length]]))
        found["long"] = [length, frequencies()]
        module(torch.zeros(1), torch.tensor([[length - 1]]))
    return found


def expected(settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings))
        config = AutoConfig.from_pretrained(folder)
    model = AutoModel.from_config(config)
    # Mistral's and Phi's layers read the window from the config; the others keep their own.
    shared = getattr(config, "sliding_window", None)
    layers = range(len(model.layers) if config.model_type == "gemma3_text" else 1)
    return {
        "config": settings,
        "rotary": [rotary(model, layer) for layer in layers],
        "windows": [getattr(layer.self_attn, "sliding_window", shared) for layer in model.layers],
    }


def defaults(model_type: str) -> dict[str, Any]:
    config = AutoConfig.for_model(model_type).get_text_config()
    keys = ["model_type", *DEFAULTS[model_type].split()]
    return {"given": model_type, "settings": {key: getattr(config, key) for key in keys}}


def write(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case) for case in cases)
    Path(__file__).with_name(name).write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    write("settings.json", [expected(SHAPE | case) for case in CASES])
    write("defaults.json", [defaults(model_type) for model_type in DEFAULTS])

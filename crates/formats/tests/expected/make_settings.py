"""Records in settings.json the RoPE frequencies and windows that transformers gives each config.

Needs the environment of tests/reference/README.md, under "Regenerating".
"""

import json
import tempfile
from pathlib import Path
from typing import Any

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
}
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = BANDS | {"original_max_position_embeddings": 256}
MISTRAL = {"model_type": "mistral"}
QWEN = {"model_type": "qwen2", "num_key_value_heads": 8, "sliding_window": 7}
ALTERNATE = ["sliding_attention", "full_attention", "sliding_attention"]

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
]


def expected(settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings))
        config = AutoConfig.from_pretrained(folder)
    model = AutoModel.from_config(config)
    # Mistral's layers read the window from the config; the others keep their own.
    shared = getattr(config, "sliding_window", None)
    return {
        "config": settings,
        "frequencies": [float(f"{value:.8g}") for value in model.rotary_emb.inv_freq.tolist()],
        "windows": [getattr(layer.self_attn, "sliding_window", shared) for layer in model.layers],
    }


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(expected(SHAPE | case)) for case in CASES)
    Path(__file__).with_name("settings.json").write_text(f"[\n{lines}\n]\n")

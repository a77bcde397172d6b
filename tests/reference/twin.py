"""Writes a GGUF file's twin: the same weights, dequantised to f32, in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

import shapes
from to_gguf import interleaved_rows


def write(source: Path, config: dict[str, Any], folder: Path) -> None:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name in shapes.of(config):
        module, kind = name.rsplit(".", 1)
        blocks = stored[f"{names[module]}.{kind}"]
        values = gguf.dequantize(blocks.data, blocks.tensor_type)
        if module.endswith(("q_proj", "k_proj")):
            values = values[np.argsort(interleaved_rows(len(values), config["head_dim"]))]
        tensors[name] = values

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

"""Writes a model as each of the hub's quantisers stores one, and beside it the weights it means.

The codes and scales are random. check_quantized.py has the quantisers' own code read them back.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import seeded

Tensors = dict[str, NDArray[Any]]
WHOLE = 1 << 20


@dataclass(frozen=True)
class Scheme:
    method: str
    # 0 for FP8.
    bits: int
    # The rows and columns that share a scale.
    shared: tuple[int, int]
    has_zeros: bool = False
    is_reordered: bool = False
    form: str = ""

    def settings(self) -> dict[str, Any]:
        rows, columns = self.shared
        common: dict[str, Any] = {"quant_method": self.method}
        if self.method == "fp8":
            return common | {"weight_block_size": None if rows == WHOLE else self.shared}
        if self.method == "compressed-tensors":
            weights = {
                "num_bits": self.bits or 8,
                "type": "int" if self.bits else "float",
                "symmetric": not self.has_zeros,
                "strategy": "channel" if columns == WHOLE else "group",
                "group_size": None if columns == WHOLE else columns,
            }
            groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
            return common | {"format": self.form, "config_groups": groups, "transform_config": {}}
        common |= {"bits": self.bits, "group_size": -1 if columns == WHOLE else columns}
        if self.method == "awq":
            return common | {"version": "gemm", "zero_point": True}
        return common | {"sym": not self.has_zeros, "desc_act": self.is_reordered}


SCHEMES = {
    "awq": Scheme("awq", 4, (1, 32), has_zeros=True),
    "gptq": Scheme("gptq", 4, (1, 64)),
    "gptq-zeros": Scheme("gptq", 4, (1, WHOLE), has_zeros=True),
    "gptq-reordered": Scheme("gptq", 4, (1, 32), has_zeros=True, is_reordered=True),
    "gptq-8": Scheme("gptq", 8, (1, 32)),
    "fp8-tensor": Scheme("fp8", 0, (WHOLE, WHOLE)),
    "fp8-blocks": Scheme("fp8", 0, (128, 128)),
    "compressed-4": Scheme("compressed-tensors", 4, (1, 32), form="pack-quantized"),
    "compressed-4-zeros": Scheme("compressed-tensors", 4, (1, 32), True, form="pack-quantized"),
    "compressed-8": Scheme("compressed-tensors", 8, (1, WHOLE), form="pack-quantized"),
    "compressed-int8": Scheme("compressed-tensors", 8, (1, WHOLE), True, form="int-quantized"),
    "compressed-fp8": Scheme("compressed-tensors", 0, (1, WHOLE), form="float-quantized"),
}


def words(codes: NDArray[Any], bits: int, order: list[int] | None = None) -> NDArray[np.int32]:
    """Packs neighbours in each row, the first in the lowest bits."""
    runs = (codes % 2**bits).astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    shifted = runs[..., order or slice(None)] << np.arange(0, 32, bits, dtype=np.uint32)
    return np.asarray(shifted.sum(axis=-1, dtype=np.uint32)).view(np.int32)


def matrix(scheme: Scheme, seed: str, shape: tuple[int, int]) -> tuple[Tensors, NDArray[Any]]:
    """Gives the stored tensors, and the weights."""
    bits, middle = scheme.bits, 2**scheme.bits // 2
    grid = tuple(math.ceil(size / side) for size, side in zip(shape, scheme.shared, strict=True))
    if bits:
        codes = seeded.integers(seed, math.prod(shape)).reshape(shape) % 2**bits
    else:
        codes = (seeded.bell(seed, shape) ** 3 * 16).astype(float8_e4m3fn)
    zeros = middle + np.round(scheme.has_zeros * seeded.bell(f"{seed}/zeros", grid)).astype(int)
    size = (
        (1 + 0.2 * seeded.bell(f"{seed}/scales", grid)) / math.sqrt(shape[1]) / (0.6 * middle or 40)
    )
    scales = size.astype(np.float16 if scheme.method in ("awq", "gptq") else bfloat16)
    groups = np.arange(shape[1]) // scheme.shared[1]
    if scheme.is_reordered:
        groups = groups[np.argsort(seeded.integers(f"{seed}/order", shape[1]), kind="stable")]
    places = np.ix_(np.arange(shape[0]) // scheme.shared[0], groups)
    weights = scales.astype(np.float32)[places] * (codes.astype(np.float32) - zeros[places])

    stored: Tensors
    if scheme.method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order)}
        stored["scales"] = scales.T
    elif scheme.method == "gptq":
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits)}
        stored |= {"scales": scales.T, "g_idx": groups.astype(np.int32)}
    elif scheme.method == "fp8":
        stored = {"weight": codes, "weight_scale_inv": scales, "activation_scale": scales[0, :1]}
    elif scheme.form == "pack-quantized":
        stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = np.array(shape)
        stored |= {"weight_zero_point": words(zeros.T, bits).T} if scheme.has_zeros else {}
    else:
        stored = {
            "weight": (codes - middle).astype(np.int8) if bits else codes,
            "weight_scale": scales,
        }
        stored |= {"weight_zero_point": (zeros - middle).astype(np.int8)} if bits else {}
    return stored, weights.astype(np.float32)


def write(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    for name, scheme in SCHEMES.items():
        tensors = load_file(source / "model.safetensors")
        twin = dict(tensors)
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            rows, columns = tensors.pop(key).shape
            stored, twin[key] = matrix(scheme, f"{name}/{key}", (rows, columns))
            tensors |= {key.removesuffix("weight") + part: stored[part] for part in stored}
        own = config | {"quantization_config": scheme.settings()}
        for path, settings, weights in [(name, own, tensors), (f"{name}-twin", config, twin)]:
            (folder / path).mkdir(parents=True)
            (folder / path / "config.json").write_text(json.dumps(settings))
            contiguous = {key: np.ascontiguousarray(tensor) for key, tensor in weights.items()}
            save_file(contiguous, folder / path / "model.safetensors", {"format": "pt"})

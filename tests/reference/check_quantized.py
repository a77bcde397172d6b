"""Checks that each quantiser's own code reads quantized.py's files as that script means them.

Needs autoawq, auto-gptq and compressed-tensors. The argument is the data folder.
"""

import runpy
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor  # type: ignore[import-not-found]
from compressed_tensors.quantization import QuantizationScheme  # type: ignore[import-not-found]
from safetensors.torch import load_file

from quantized import SCHEMES, Scheme


def source(package: str, path: str) -> dict[str, Any]:
    """One file's names. Importing either package whole needs an older transformers."""
    return runpy.run_path(str(distribution(package).locate_file(path)))


def read(scheme: Scheme, stored: dict[str, Any], rows: int, columns: int) -> object:
    settings = scheme.settings()
    if scheme.method == "awq":
        dequantize = source("autoawq", "awq/utils/packing_utils.py")["dequantize_gemm"]
        return dequantize(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, 32).T
    if scheme.method == "gptq":
        linear = source("auto-gptq", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
        layer = linear(scheme.bits, settings["group_size"], columns, rows, False)
        layer.load_state_dict(stored)
        return layer.float()(torch.eye(columns)).T
    if scheme.method == "fp8":
        scales = stored["weight_scale_inv"].float()
        for axis, size in enumerate([rows, columns]):
            scales = scales.repeat_interleave(min(size, scheme.shared[axis]), axis)
        return stored["weight"].float() * scales[:rows, :columns]
    stored["weight_scale"] = stored["weight_scale"].float()
    own = QuantizationScheme(**settings["config_groups"]["group_0"])
    return BaseCompressor.get_value_from_registry(scheme.form).decompress(stored, own)["weight"]


def main(data: Path) -> None:
    for name, scheme in SCHEMES.items():
        stored, twin = (load_file(data / it / "model.safetensors") for it in [name, f"{name}-twin"])
        for key in [key for key in twin if key.endswith("_proj.weight")]:
            module = key.removesuffix("weight")
            own = {it.removeprefix(module): stored[it] for it in stored if it.startswith(module)}
            torch.testing.assert_close(read(scheme, own, *twin[key].shape), twin[key])
        print(f"{name}: the same")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "quantized")

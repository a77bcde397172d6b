"""Writes a Llama folder as the F16 GGUF that llama.cpp's converter gives, without its PyTorch.

Covers only the test models: plain or Llama 3 RoPE, and SmolLM's tokenizer or none.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file


def convert(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= config.get("rope_parameters", {})

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(folder.name)
    add_settings(writer, config)
    add_tokenizer(writer, folder)
    add_tensors(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    # The merges, the special ids and the chat template.
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)


def add_tensors(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    if config.get("rope_scaling"):
        writer.add_tensor("rope_freqs.weight", llama3_divisors(config))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in sorted(load_file(file).items()):
            module, kind = name.rsplit(".", 1)
            if module.endswith(("q_proj", "k_proj")):
                tensor = tensor[interleaved_rows(len(tensor), config["head_dim"])]
            dtype = np.float32 if tensor.ndim == 1 else np.float16
            writer.add_tensor(f"{names[module]}.{kind}", tensor.astype(dtype))


def interleaved_rows(rows: int, head_dim: int) -> NDArray[np.int64]:
    """Hugging Face rotates a head's row i with row i + head_dim / 2; GGML rotates neighbours."""
    head, row = np.divmod(np.arange(rows), head_dim)
    return np.asarray(head * head_dim + row // 2 + row % 2 * (head_dim // 2))


def llama3_divisors(config: dict[str, Any]) -> NDArray[np.float32]:
    """What each RoPE frequency is divided by: 1 for the fast ones, `factor` for the slow."""
    scaling, head_dim = config["rope_scaling"], config["head_dim"]
    frequencies = config["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * np.pi)
    band = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
    multipliers = np.interp(turns, band, [1 / scaling["factor"], 1])
    return np.asarray(1 / multipliers, np.float32)

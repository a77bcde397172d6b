"""Gemma 4's tiny checkpoints: their tensors, and what llama.cpp's converter makes of them."""

from typing import TYPE_CHECKING, Any

import numpy as np

# check_converter.py must be the first to import it, from llama.cpp's sources.
if TYPE_CHECKING:
    import gguf

LOCAL, GLOBAL = "sliding_attention", "full_attention"
TEXT = {
    "model_type": "gemma4_text",
    "vocab_size": 311,
    "vocab_size_per_layer_input": 311,
    "hidden_size": 192,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "eos_token_id": 1,
    "num_attention_heads": 2,
    "sliding_window": 24,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 500.0},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
}
# As E2B: an embedding for each layer, and last layers that share caches and have wider MLPs.
SMALL = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "text_config": {
        **TEXT,
        "intermediate_size": 128,
        "num_hidden_layers": 5,
        "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 128,
    },
}
# As 26B-A4B: experts, and global layers with fewer heads, whose keys are their values too.
SPARSE = {
    **TEXT,
    "architectures": ["Gemma4ForCausalLM"],
    "dtype": "bfloat16",
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": [LOCAL, GLOBAL],
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
# Scores are not divided by the root of a head's length. The router's input is, by that of a row's,
# and a flat router would have near ties that matter.
GAINS = {"q_norm": 0.28, "k_norm": 0.28, "proj": 42.0}
# The tensors that are no module's weight, by the ends of their names.
NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def key_heads(config: dict[str, Any]) -> list[int]:
    local = config["num_key_value_heads"]
    heads = {LOCAL: local, GLOBAL: config.get("num_global_key_value_heads", local)}
    return [heads[kind] for kind in config["layer_types"]]


def inner_widths(config: dict[str, Any]) -> list[int]:
    shared, inner = config["num_kv_shared_layers"], config["intermediate_size"]
    wide = 2 * inner if config.get("use_double_wide_mlp") else inner
    return [inner] * (config["num_hidden_layers"] - shared) + [wide] * shared


def shapes(whole: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    config = whole.get("text_config", whole)
    hidden, own = config["hidden_size"], config["hidden_size_per_layer_input"]
    found: dict[str, tuple[int, ...]] = {"embed_tokens.weight": (config["vocab_size"], hidden)}
    found["norm.weight"] = (hidden,)
    if own:
        every = own * config["num_hidden_layers"]
        found["embed_tokens_per_layer.weight"] = (config["vocab_size"], every)
        found["per_layer_model_projection.weight"] = (every, hidden)
        found["per_layer_projection_norm.weight"] = (own,)
    for layer in range(config["num_hidden_layers"]):
        found |= {f"layers.{layer}.{name}": at for name, at in layer_shapes(config, layer).items()}
    prefix = "model" if config is whole else "model.language_model"
    return {f"{prefix}.{name}": shape for name, shape in found.items()}


def layer_shapes(config: dict[str, Any], layer: int) -> dict[str, tuple[int, ...]]:
    """As published, layers that share a cache still have projections for keys and values."""
    hidden, own = config["hidden_size"], config["hidden_size_per_layer_input"]
    is_local, inner = config["layer_types"][layer] == LOCAL, inner_widths(config)[layer]
    dim = config["head_dim" if is_local else "global_head_dim"]
    queries, keys = config["num_attention_heads"] * dim, key_heads(config)[layer] * dim
    modules: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (dim,),
        "self_attn.k_norm": (dim,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    others: dict[str, tuple[int, ...]] = {"layer_scalar": (1,)}
    if is_local or not config.get("attention_k_eq_v"):
        modules["self_attn.v_proj"] = (keys, hidden)
    if own:
        modules |= {"per_layer_input_gate": (own, hidden), "per_layer_projection": (hidden, own)}
        norms.append("post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        count, narrow = config["num_experts"], config["moe_intermediate_size"]
        modules["router.proj"] = (count, hidden)
        norms += ["pre_feedforward_layernorm_2"]
        norms += ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        others |= {"router.scale": (hidden,), "router.per_expert_scale": (count,)}
        others["experts.gate_up_proj"] = (count, 2 * narrow, hidden)
        others["experts.down_proj"] = (count, hidden, narrow)
    modules |= dict.fromkeys(norms, (hidden,))
    return others | {f"{name}.weight": shape for name, shape in modules.items()}


def add_settings(writer: "gguf.GGUFWriter", config: dict[str, Any]) -> None:
    """Some replace the usual ones."""
    local, long = config["head_dim"], config["global_head_dim"]
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind == LOCAL for kind in config["layer_types"]])
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        writer.add_uint32(f"gemma4.{key}", long)
        writer.add_uint32(f"gemma4.{key}_swa", local)
    if config.get("use_double_wide_mlp"):
        writer.add_feed_forward_length(inner_widths(config))
    if config.get("enable_moe_block"):
        writer.add_head_count_kv(key_heads(config))
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["top_k_experts"])
    turns = np.arange(long // 2) < long * config["partial_rotary_factor"] // 2
    writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))

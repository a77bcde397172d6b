"""Tiny checkpoints of the families in examples/, spelt as the published ones are."""

from tiny import Tiny
from tiny_families import SHAPE

DECODER = {
    **SHAPE,
    "torch_dtype": "bfloat16",
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

MODELS = [
    Tiny(
        "tiny-olmo2",
        {
            **DECODER,
            "architectures": ["Olmo2ForCausalLM"],
            "model_type": "olmo2",
            "rms_norm_eps": 1e-6,
            "rope_theta": 500000.0,
        },
        # No norm comes before the first attention, so the embeddings must be of its output's size.
        gains={"embed_tokens": 14.0, "q_norm": 1.2, "k_norm": 1.2},
    ),
    Tiny(
        "tiny-lfm2",
        {
            **DECODER,
            "architectures": ["Lfm2ForCausalLM"],
            "model_type": "lfm2",
            "num_hidden_layers": 4,
            "full_attn_idxs": [1, 3],
            "conv_L_cache": 3,
            # These come to `intermediate_size`.
            "block_ff_dim": 340,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 64,
            "norm_eps": 1e-5,
            "rope_theta": 1000.0,
        },
        gains={"q_layernorm": 1.2, "k_layernorm": 1.2, "in_proj": 0.8},
    ),
]

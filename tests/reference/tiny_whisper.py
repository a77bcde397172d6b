"""A random Whisper with large-v3's 128 bands, a window of three seconds and a small vocabulary."""

import json
from pathlib import Path

from tiny import Tiny

END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE = range(300, 306)
EARLIER, NO_SPEECH, NO_TIMESTAMPS = range(306, 309)
ROWS = 150
VOCABULARY = NO_TIMESTAMPS + ROWS + 2

MODEL = Tiny(
    "tiny-whisper",
    {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "torch_dtype": "float16",
        "vocab_size": VOCABULARY,
        "num_mel_bins": 128,
        "d_model": 192,
        "encoder_layers": 2,
        "encoder_attention_heads": 3,
        "encoder_ffn_dim": 256,
        "decoder_layers": 2,
        "decoder_attention_heads": 3,
        "decoder_ffn_dim": 256,
        "max_source_positions": ROWS,
        "max_target_positions": 48,
        "decoder_start_token_id": START,
        "bos_token_id": END,
        "eos_token_id": END,
        "pad_token_id": END,
        "begin_suppress_tokens": None,
    },
    gains={"embed_positions": 20.0, "q_proj": 1.4, "k_proj": 1.4},
)


def write_text_files(folder: Path) -> None:
    """The tokenizer's word for token 7 is `w7`."""
    generation = {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "prev_sot_token_id": EARLIER,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        # With one timestamp no segment ends, so the text is never cut and heard again.
        "suppress_tokens": [5, *range(START, NO_TIMESTAMPS), *range(NO_TIMESTAMPS + 2, VOCABULARY)],
        "max_initial_timestamp_index": 5,
        "max_length": 48,
        "alignment_heads": [[1, 0], [1, 2]],
    }
    words = {f"w{token}": token for token in range(END)}
    tokenizer = {
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "w0", "vocab": words},
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

//! GGUF, safetensors, model settings and the Hugging Face hub.

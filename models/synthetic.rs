//! The sizes of published models, which `bench --synthetic` fills with noise.

use portfire_formats::synthetic::Shape;

#[rustfmt::skip]
const LLAMA: Shape = Shape {
    name: "llama-3-8b", architecture: "llama", layers: 32, width: 4096, heads: 32, kv_heads: 8, head_dim: 128,
    hidden: 14336, vocabulary: 128256, rope_base: 5e5, tied: false,
    experts: None, has_head_norms: false, has_post_norms: false, window: None, delta_heads: None,
};

#[rustfmt::skip]
const QWEN3: Shape = Shape {
    name: "qwen3-8b", architecture: "qwen3", layers: 36, hidden: 12288, vocabulary: 151936, rope_base: 1e6,
    has_head_norms: true, ..LLAMA
};

#[rustfmt::skip]
const QWEN3_5: Shape = Shape {
    name: "qwen3.5-9b", architecture: "qwen35", layers: 32, heads: 16, kv_heads: 4, head_dim: 256, vocabulary: 248320,
    rope_base: 1e7, delta_heads: Some(32), ..QWEN3
};

#[rustfmt::skip]
pub const SHAPES: &[Shape] = &[
    Shape { name: "smollm2-135m", layers: 30, width: 576, heads: 9, kv_heads: 3, head_dim: 64, hidden: 1536,
            vocabulary: 49152, rope_base: 1e5, tied: true, ..LLAMA },
    Shape { name: "llama-3.2-1b", layers: 16, width: 2048, head_dim: 64, hidden: 8192, tied: true, ..LLAMA },
    Shape { name: "llama-2-7b", kv_heads: 32, hidden: 11008, vocabulary: 32000, rope_base: 1e4, ..LLAMA },
    LLAMA,
    Shape { name: "llama-2-13b", layers: 40, width: 5120, heads: 40, kv_heads: 40, hidden: 13824,
            vocabulary: 32000, rope_base: 1e4, ..LLAMA },
    Shape { name: "gemma-3-4b", architecture: "gemma3", layers: 34, width: 2560, heads: 8, kv_heads: 4,
            head_dim: 256, hidden: 10240, vocabulary: 262144, rope_base: 1e6, tied: true,
            has_head_norms: true, has_post_norms: true, window: Some(1024), ..LLAMA },
    QWEN3,
    Shape { name: "qwen3-30b-a3b", architecture: "qwen3moe", layers: 48, width: 2048, kv_heads: 4, hidden: 768,
            experts: Some((128, 8)), ..QWEN3 },
    Shape { name: "qwen3.5-0.8b", layers: 24, width: 1024, heads: 8, kv_heads: 2, hidden: 3584, tied: true,
            delta_heads: Some(16), ..QWEN3_5 },
    QWEN3_5,
    Shape { name: "qwen3.5-27b", layers: 64, width: 5120, heads: 24, hidden: 17408, delta_heads: Some(48), ..QWEN3_5 },
    Shape { name: "qwen3.5-35b-a3b", architecture: "qwen35moe", layers: 40, width: 2048, kv_heads: 2, hidden: 512,
            experts: Some((256, 8)), ..QWEN3_5 },
    Shape { name: "mixtral-8x7b", vocabulary: 32000, rope_base: 1e6, experts: Some((8, 2)), ..LLAMA },
];

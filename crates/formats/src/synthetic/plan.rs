//! Which tensors and settings a synthetic model has.

use crate::DType::{self, F16, F32};
use crate::error::list;
use crate::gguf::{Contents, Fields};
use crate::mix::fitting;
use crate::{Error, Mix, Result, TensorInfo};

const CONTEXT: u32 = 32768;
const GEMMA_WINDOW: u32 = 1024;

struct Shape {
    name: &'static str,
    architecture: &'static str,
    layers: usize,
    width: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    hidden: usize,
    vocabulary: usize,
    rope_base: f32,
    tied: bool,
    /// In each layer, and for each token. `hidden` is then one expert's.
    experts: Option<(usize, usize)>,
}

#[rustfmt::skip]
const SHAPES: [Shape; 9] = [
    Shape { name: "smollm2-135m", architecture: "llama", layers: 30, width: 576, heads: 9, kv_heads: 3,
            head_dim: 64, hidden: 1536, vocabulary: 49152, rope_base: 1e5, tied: true, experts: None },
    Shape { name: "llama-3.2-1b", architecture: "llama", layers: 16, width: 2048, heads: 32, kv_heads: 8,
            head_dim: 64, hidden: 8192, vocabulary: 128256, rope_base: 5e5, tied: true, experts: None },
    Shape { name: "llama-2-7b", architecture: "llama", layers: 32, width: 4096, heads: 32, kv_heads: 32,
            head_dim: 128, hidden: 11008, vocabulary: 32000, rope_base: 1e4, tied: false, experts: None },
    Shape { name: "llama-3-8b", architecture: "llama", layers: 32, width: 4096, heads: 32, kv_heads: 8,
            head_dim: 128, hidden: 14336, vocabulary: 128256, rope_base: 5e5, tied: false, experts: None },
    Shape { name: "llama-2-13b", architecture: "llama", layers: 40, width: 5120, heads: 40, kv_heads: 40,
            head_dim: 128, hidden: 13824, vocabulary: 32000, rope_base: 1e4, tied: false, experts: None },
    Shape { name: "gemma-3-4b", architecture: "gemma3", layers: 34, width: 2560, heads: 8, kv_heads: 4,
            head_dim: 256, hidden: 10240, vocabulary: 262144, rope_base: 1e6, tied: true, experts: None },
    Shape { name: "qwen3-8b", architecture: "qwen3", layers: 36, width: 4096, heads: 32, kv_heads: 8,
            head_dim: 128, hidden: 12288, vocabulary: 151936, rope_base: 1e6, tied: false, experts: None },
    Shape { name: "qwen3-30b-a3b", architecture: "qwen3moe", layers: 48, width: 2048, heads: 32, kv_heads: 4,
            head_dim: 128, hidden: 768, vocabulary: 151936, rope_base: 1e6, tied: false,
            experts: Some((128, 8)) },
    Shape { name: "mixtral-8x7b", architecture: "llama", layers: 32, width: 4096, heads: 32, kv_heads: 8,
            head_dim: 128, hidden: 14336, vocabulary: 32000, rope_base: 1e6, tied: false, experts: Some((8, 2)) },
];

pub(super) struct Plan {
    pub contents: Contents,
    pub tensors: Vec<(String, TensorInfo)>,
}

impl Plan {
    pub fn new(spec: &str) -> Result<Self> {
        let (shape, mix) = spec.split_once(':').unwrap_or_default();
        let shape = SHAPES.iter().find(|known| known.name.eq_ignore_ascii_case(shape));
        let Some((shape, mix)) = shape.zip(mix.parse().ok()) else {
            let (shapes, types) = (list(SHAPES.map(|shape| shape.name)), list(Mix::ALL));
            let form = "write SHAPE:TYPE, such as llama-2-7b:q4_0";
            let problem = format!("is not a synthetic model\n  {form}\n  shapes: {shapes}\n  types: {types}");
            return Err(Error::model(format!("{spec:?}"), problem));
        };
        let tensors = tensors(shape, mix);
        Ok(Self { contents: fields(shape).contents(&tensors), tensors })
    }
}

fn tensors(shape: &Shape, mix: Mix) -> Vec<(String, TensorInfo)> {
    let Shape { layers, width, head_dim, hidden, vocabulary, .. } = *shape;
    let (queries, keys) = (shape.heads * head_dim, shape.kv_heads * head_dim);
    let mut tensors = vec![("token_embd".to_string(), vec![vocabulary, width])];
    tensors.extend((!shape.tied).then(|| ("output".into(), vec![vocabulary, width])));
    tensors.push(("output_norm".into(), vec![width]));
    let mut parts = vec![
        ("attn_norm", vec![width]),
        ("attn_q", vec![queries, width]),
        ("attn_k", vec![keys, width]),
        ("attn_v", vec![keys, width]),
        ("attn_output", vec![width, queries]),
        ("ffn_norm", vec![width]),
    ];
    parts.extend(match shape.experts {
        Some((count, _)) => vec![
            ("ffn_gate_inp", vec![count, width]),
            ("ffn_gate_exps", vec![count, hidden, width]),
            ("ffn_up_exps", vec![count, hidden, width]),
            ("ffn_down_exps", vec![count, width, hidden]),
        ],
        None => vec![
            ("ffn_gate", vec![hidden, width]),
            ("ffn_up", vec![hidden, width]),
            ("ffn_down", vec![width, hidden]),
        ],
    });
    if shape.architecture != "llama" {
        parts.extend(["attn_q_norm", "attn_k_norm"].map(|name| (name, vec![head_dim])));
    }
    if shape.architecture == "gemma3" {
        parts.extend(["post_attention_norm", "post_ffw_norm"].map(|name| (name, vec![width])));
    }
    for layer in 0..layers {
        tensors.extend(parts.iter().map(|(part, shape)| (format!("blk.{layer}.{part}"), shape.clone())));
    }
    let output = if shape.tied { "token_embd" } else { "output" };
    let describe = |(module, shape): (String, Vec<usize>)| {
        let name = format!("{module}.weight");
        let wanted: DType = if module == output { mix.output } else { mix.of_matrix(&name, layers) };
        let dtype = match shape[..] {
            [_] => F32,
            _ if module.ends_with("ffn_gate_inp") => F16,
            _ => fitting(wanted, shape[shape.len() - 1]),
        };
        (name, TensorInfo { dtype, shape })
    };
    tensors.into_iter().map(describe).collect()
}

fn fields(shape: &Shape) -> Fields {
    let (mut fields, key) = (Fields::default(), |name: &str| format!("{}.{name}", shape.architecture));
    fields.set("general.architecture", shape.architecture);
    fields.set("tokenizer.ggml.model", "none");
    fields.set(&key("context_length"), CONTEXT);
    let mut counts = vec![
        ("vocab_size", shape.vocabulary),
        ("block_count", shape.layers),
        ("embedding_length", shape.width),
        ("feed_forward_length", shape.hidden),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("rope.dimension_count", shape.head_dim),
    ];
    if shape.head_dim * shape.heads != shape.width {
        counts.extend([("attention.key_length", shape.head_dim), ("attention.value_length", shape.head_dim)]);
    }
    if let Some((count, active)) = shape.experts {
        counts.extend([("expert_count", count), ("expert_used_count", active)]);
        counts.push(("expert_feed_forward_length", shape.hidden));
    }
    counts.into_iter().for_each(|(name, count)| fields.set(&key(name), count as u32));
    fields.set(&key("attention.layer_norm_rms_epsilon"), 1e-5f32);
    fields.set(&key("rope.freq_base"), shape.rope_base);
    if shape.architecture == "gemma3" {
        fields.set(&key("attention.sliding_window"), GEMMA_WINDOW);
    }
    fields
}

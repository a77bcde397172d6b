//! Which tensors a synthetic model has, and the GGUF header that lists them.

use crate::DType::{self, F16, F32, Q4_0, Q4K, Q6K, Q8_0};
use crate::error::list;
use crate::{Error, Result};

const CONTEXT: usize = 32768;
/// GGUF's default, which every tensor here fills exactly.
const ALIGNMENT: usize = 32;

struct Shape {
    name: &'static str,
    layers: usize,
    width: usize,
    heads: usize,
    kv_heads: usize,
    hidden: usize,
    vocabulary: usize,
    rope_base: f32,
    tied: bool,
}

#[rustfmt::skip]
const SHAPES: [Shape; 5] = [
    Shape { name: "smollm2-135m", layers: 30, width: 576, heads: 9, kv_heads: 3,
            hidden: 1536, vocabulary: 49152, rope_base: 1e5, tied: true },
    Shape { name: "llama-3.2-1b", layers: 16, width: 2048, heads: 32, kv_heads: 8,
            hidden: 8192, vocabulary: 128256, rope_base: 5e5, tied: true },
    Shape { name: "llama-2-7b", layers: 32, width: 4096, heads: 32, kv_heads: 32,
            hidden: 11008, vocabulary: 32000, rope_base: 1e4, tied: false },
    Shape { name: "llama-3-8b", layers: 32, width: 4096, heads: 32, kv_heads: 8,
            hidden: 14336, vocabulary: 128256, rope_base: 5e5, tied: false },
    Shape { name: "llama-2-13b", layers: 40, width: 5120, heads: 40, kv_heads: 40,
            hidden: 13824, vocabulary: 32000, rope_base: 1e4, tied: false },
];

/// The types in a file of that name.
struct Mix {
    name: &'static str,
    usual: DType,
    output: DType,
    /// For the value and down projections of about half the layers.
    sensitive: DType,
}

const MIXES: [Mix; 4] = [
    Mix { name: "f16", usual: F16, output: F16, sensitive: F16 },
    Mix { name: "q8_0", usual: Q8_0, output: Q8_0, sensitive: Q8_0 },
    Mix { name: "q4_0", usual: Q4_0, output: Q6K, sensitive: Q4_0 },
    Mix { name: "q4_k_m", usual: Q4K, output: Q6K, sensitive: Q6K },
];

pub(super) struct Tensor {
    name: String,
    pub dtype: DType,
    /// In GGUF's order: columns first.
    dimensions: Vec<usize>,
    /// From the end of the header.
    pub offset: u64,
    pub bytes: u64,
}

pub(super) struct Plan {
    pub header: Vec<u8>,
    pub tensors: Vec<Tensor>,
}

impl Plan {
    pub fn new(spec: &str) -> Result<Self> {
        let lowercase = spec.to_ascii_lowercase();
        let (shape, mix) = lowercase.split_once(':').unwrap_or_default();
        let shape = SHAPES.iter().find(|known| known.name == shape);
        let Some((shape, mix)) = shape.zip(MIXES.iter().find(|known| known.name == mix)) else {
            let (shapes, types) = (list(SHAPES.map(|shape| shape.name)), list(MIXES.map(|mix| mix.name)));
            let form = "write SHAPE:TYPE, such as llama-2-7b:q4_0";
            let problem = format!("is not a synthetic model\n  {form}\n  shapes: {shapes}\n  types: {types}");
            return Err(Error::model(format!("{spec:?}"), problem));
        };
        let tensors = tensors(shape, mix);
        Ok(Self { header: header(shape, &tensors), tensors })
    }

    pub fn size(&self) -> u64 {
        self.header.len() as u64 + self.tensors.iter().map(|tensor| tensor.bytes).sum::<u64>()
    }
}

fn tensors(shape: &Shape, mix: &Mix) -> Vec<Tensor> {
    let Shape { layers, width, hidden, vocabulary, .. } = *shape;
    let kv_width = width / shape.heads * shape.kv_heads;
    let (mut tensors, mut offset) = (Vec::new(), 0);
    let mut add = |name: &str, dtype: DType, dimensions: &[usize]| {
        let dtype = if dimensions[0].is_multiple_of(dtype.block_len()) { dtype } else { Q8_0 };
        let bytes = dtype.row_bytes(dimensions.iter().product()) as u64;
        assert!(bytes.is_multiple_of(ALIGNMENT as u64), "{name} would need padding");
        tensors.push(Tensor {
            name: format!("{name}.weight"),
            dtype,
            dimensions: dimensions.into(),
            offset,
            bytes,
        });
        offset += bytes;
    };
    if shape.tied {
        add("token_embd", mix.output, &[width, vocabulary]);
    } else {
        add("token_embd", mix.usual, &[width, vocabulary]);
        add("output", mix.output, &[width, vocabulary]);
    }
    add("output_norm", F32, &[width]);
    // llama.cpp spends its extra bits on the first and last eighth of the layers, and every third between.
    let middle = layers / 8..7 * layers / 8;
    for layer in 0..layers {
        let favoured = !middle.contains(&layer) || (layer - middle.start) % 3 == 2;
        let sensitive = if favoured { mix.sensitive } else { mix.usual };
        let mut add =
            |part, dtype, dimensions: &[usize]| add(&format!("blk.{layer}.{part}"), dtype, dimensions);
        add("attn_norm", F32, &[width]);
        add("attn_q", mix.usual, &[width, width]);
        add("attn_k", mix.usual, &[width, kv_width]);
        add("attn_v", sensitive, &[width, kv_width]);
        add("attn_output", mix.usual, &[width, width]);
        add("ffn_norm", F32, &[width]);
        add("ffn_gate", mix.usual, &[width, hidden]);
        add("ffn_up", mix.usual, &[width, hidden]);
        add("ffn_down", sensitive, &[hidden, width]);
    }
    tensors
}

fn header(shape: &Shape, tensors: &[Tensor]) -> Vec<u8> {
    let word = |value: usize| (value as u32).to_le_bytes().to_vec();
    let long = |value: usize| (value as u64).to_le_bytes().to_vec();
    let string = |text: &str| [long(text.len()), text.into()].concat();
    // A value follows the number of its type.
    let count = |value| [word(4), word(value)].concat();
    let float = |value: f32| [word(6), value.to_le_bytes().into()].concat();
    let text = |value| [word(8), string(value)].concat();
    let settings = [
        ("general.architecture", text("llama")),
        ("tokenizer.ggml.model", text("none")),
        ("llama.vocab_size", count(shape.vocabulary)),
        ("llama.context_length", count(CONTEXT)),
        ("llama.block_count", count(shape.layers)),
        ("llama.embedding_length", count(shape.width)),
        ("llama.feed_forward_length", count(shape.hidden)),
        ("llama.attention.head_count", count(shape.heads)),
        ("llama.attention.head_count_kv", count(shape.kv_heads)),
        ("llama.attention.layer_norm_rms_epsilon", float(1e-5)),
        ("llama.rope.dimension_count", count(shape.width / shape.heads)),
        ("llama.rope.freq_base", float(shape.rope_base)),
    ];
    let mut header = [b"GGUF".into(), word(3), long(tensors.len()), long(settings.len())].concat();
    for (key, value) in settings {
        header.extend([string(key), value].concat());
    }
    for Tensor { name, dtype, dimensions, offset, .. } in tensors {
        header.extend([string(name), word(dimensions.len())].concat());
        header.extend(dimensions.iter().copied().flat_map(long));
        header.extend(dtype.ggml_id().to_le_bytes());
        header.extend(offset.to_le_bytes());
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    header
}

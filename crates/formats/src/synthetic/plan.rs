//! Which tensors and settings a synthetic model has.

use crate::DType::{self, F16, F32};
use crate::error::list;
use crate::gguf::{Contents, Fields};
use crate::mix::fitting;
use crate::{Error, Mix, Result, TensorInfo};

const CONTEXT: u32 = 32768;

/// A published model's sizes, for [`write`](super::write) to fill with noise.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub name: &'static str,
    /// As GGUF calls it.
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub rope_base: f32,
    pub tied: bool,
    /// In each layer, and for each token. `hidden` is then one expert's.
    pub experts: Option<(usize, usize)>,
    pub has_head_norms: bool,
    /// Whether the outputs of the attention and the MLP are normalised too.
    pub has_post_norms: bool,
    pub window: Option<u32>,
}

pub(super) struct TensorPlan {
    pub contents: Contents,
    pub tensors: Vec<(String, TensorInfo)>,
}

impl TensorPlan {
    pub fn new(spec: &str, shapes: &[Shape]) -> Result<Self> {
        let (shape, mix) = spec.split_once(':').unwrap_or_default();
        let shape = shapes.iter().find(|known| known.name.eq_ignore_ascii_case(shape));
        let Some((shape, mix)) = shape.zip(mix.parse().ok()) else {
            let (shapes, types) = (list(shapes.iter().map(|shape| shape.name)), list(Mix::ALL));
            let form = "write SHAPE:TYPE";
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
    if shape.has_head_norms {
        parts.extend(["attn_q_norm", "attn_k_norm"].map(|name| (name, vec![head_dim])));
    }
    if shape.has_post_norms {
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
    if let Some(window) = shape.window {
        fields.set(&key("attention.sliding_window"), window);
    }
    fields
}

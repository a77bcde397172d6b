//! However a file holds its experts, each is a matrix of its own.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::gguf_writer::Gguf;
use crate::support::{assert_refused, folder, open, open_gguf};

#[test]
fn stacked_joined_or_apart() {
    let files = [
        Gguf::llama().tensor("blk.0.ffn_up_exps.weight", 0, &[2, 1, 2], &[2.0, 3.0, 6.0, 7.0]),
        Gguf::llama().tensor(
            "blk.0.ffn_gate_up_exps.weight",
            0,
            &[2, 2, 2],
            &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
        ),
        Gguf::llama().tensor("blk.0.ffn_up.1.weight", 0, &[2, 1], &[6.0, 7.0]),
    ];
    for file in files {
        let checkpoint = open_gguf(&file.bytes()).unwrap();
        let matrix = checkpoint.tensor("model.layers.0.mlp.experts.1.up_proj.weight").unwrap();
        assert_eq!((matrix.shape(), matrix.to_f32()), (&[1, 2][..], vec![6.0, 7.0]));
    }
}

#[test]
fn stacks_that_cannot_be_taken_apart() {
    let stack = |name, shape: &[u64]| Gguf::llama().tensor(name, 0, shape, &[0.0; 4]);
    let twice =
        stack("blk.0.ffn_up_exps.weight", &[2, 1, 2]).tensor("blk.0.ffn_up.1.weight", 0, &[2, 1], &[0.0; 2]);
    for (file, complaint) in [
        (stack("blk.0.ffn_up_exps.weight", &[2, 2]), "is no stack"),
        (stack("blk.0.ffn_gate_up_exps.weight", &[2, 1, 2]), "is no stack"),
        (twice, "two tensors stand for"),
    ] {
        assert_refused(open_gguf(&file.bytes()), &[complaint]);
    }
}

#[test]
fn a_family_that_says_nothing_has_its_stacks_whole_and_apart() {
    const STACK: &str = "layers.0.moe.experts.gate_up_proj";
    let (model, values) = (folder(json!({ "model_type": "novel" }), &[]), [0f32, 1.0, 2.0, 3.0]);
    let stack = TensorView::new(Dtype::F32, vec![2, 2, 1], bytemuck::cast_slice(&values)).unwrap();
    std::fs::write(
        model.path().join("model.safetensors"),
        safetensors::serialize([(STACK, stack)], None).unwrap(),
    )
    .unwrap();
    let checkpoint = open(&model).unwrap();
    assert_eq!(checkpoint.tensor("layers.0.moe.experts.1.gate_proj.weight").unwrap().to_f32(), [2.0]);
    assert_eq!(checkpoint.tensor(STACK).unwrap().to_f32(), values);
    assert_eq!([checkpoint.unused(|_| false).len(), checkpoint.unused(|name| name == STACK).len()], [4, 0]);
}

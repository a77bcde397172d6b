//! However a GGUF file holds its experts, each is a matrix of its own.

use crate::gguf_writer::{Gguf, integer};
use crate::support::{assert_refused, open_gguf};

fn mixtral() -> Gguf {
    Gguf::llama().key("llama.expert_count", integer(2)).key("llama.expert_used_count", integer(1))
}

#[test]
fn stacked_joined_or_apart() {
    let files = [
        mixtral().tensor("blk.0.ffn_up_exps.weight", 0, &[2, 1, 2], &[2.0, 3.0, 6.0, 7.0]),
        mixtral().tensor(
            "blk.0.ffn_gate_up_exps.weight",
            0,
            &[2, 2, 2],
            &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
        ),
        mixtral().tensor("blk.0.ffn_up.1.weight", 0, &[2, 1], &[6.0, 7.0]),
    ];
    for file in files {
        let checkpoint = open_gguf(&file.bytes()).unwrap();
        let matrix = checkpoint.tensor("model.layers.0.mlp.experts.1.up_proj.weight").unwrap();
        assert_eq!((matrix.shape(), matrix.to_f32()), (&[1, 2][..], vec![6.0, 7.0]));
    }
}

#[test]
fn stacks_that_cannot_be_taken_apart() {
    let stack = |name, shape: &[u64]| mixtral().tensor(name, 0, shape, &[0.0; 4]);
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

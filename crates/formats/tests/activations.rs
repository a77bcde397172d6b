use std::fs;
use std::path::{Path, PathBuf};

use portfire_formats::{Activations, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use crate::support::{assert_refused, data, open};

fn recorded() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/reference/expected/tiny-qwen3-activations.safetensors")
}

fn read(bytes: &[u8]) -> Result<Activations> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("saved.safetensors");
    fs::write(&path, bytes).unwrap();
    Activations::read(&path)
}

#[test]
fn modules_come_in_the_order_in_which_they_finished() {
    let Activations { input_ids, outputs } = Activations::read(&recorded()).unwrap();
    let place = |name: &str| outputs.iter().position(|(own, _)| own == name).unwrap();
    let names =
        ["model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.0", "model.layers.1", "lm_head"];
    assert!(names.map(place).is_sorted());

    let table = open(data("tiny-qwen3")).unwrap().tensor("model.embed_tokens.weight").unwrap();
    let (width, table) = (table.columns(), table.to_f32());
    let rows = input_ids.iter().flat_map(|&token| &table[token as usize * width..][..width]);
    assert_eq!(outputs[0].0, "model.embed_tokens");
    assert_eq!(outputs[0].1.to_f32(), rows.copied().collect::<Vec<_>>());
}

#[test]
fn a_file_that_lacks_a_part_says_which() {
    let file = |token: i32, order: Option<&str>, rows: usize| {
        let tensors = [
            ("input_ids", TensorView::new(Dtype::I32, vec![1], bytemuck::bytes_of(&token)).unwrap()),
            ("norm", TensorView::new(Dtype::F32, vec![rows, 2 / rows], &[0; 8]).unwrap()),
        ];
        let metadata = order.map(|order| [("order".into(), order.into())].into());
        read(&safetensors::serialize(tensors, metadata).unwrap())
    };
    assert_eq!(file(7, Some(r#"["norm"]"#), 1).unwrap().input_ids, [7]);
    assert_refused(file(-1, Some(r#"["norm"]"#), 1), &["`input_ids`"]);
    assert_refused(file(7, None, 1), &["`order`", "save_activations.py"]);
    assert_refused(file(7, Some(r#"["head"]"#), 1), &["`head`"]);
    assert_refused(file(7, Some(r#"["norm"]"#), 2), &["`norm`", "1 rows"]);
    assert_refused(Activations::read(&data("tiny-qwen3/model.safetensors")), &["save_activations.py"]);
}

#[test]
fn a_file_that_ends_early_is_called_truncated() {
    let bytes = fs::read(recorded()).unwrap();
    for len in [0, 100, bytes.len() - 1] {
        assert_refused(read(&bytes[..len]), &["saved.safetensors is truncated"]);
    }
}

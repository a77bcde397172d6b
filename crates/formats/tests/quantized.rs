use std::fs;

use portfire_formats::DType::{self, Q4_0, Q4_1, Q8_0};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_refused, copy, data, open};

/// Each with the error that a weight may have, as a share of the largest: none, that of a minimum in f16, or
/// half a step of Q8_0.
const SCHEMES: [(&str, DType, f32); 12] = [
    ("awq", Q4_1, 1e-3),
    ("gptq", Q4_0, 0.0),
    ("gptq-zeros", Q4_1, 1e-3),
    ("gptq-reordered", Q8_0, 4.5e-3),
    ("gptq-8", Q8_0, 0.0),
    ("fp8-tensor", Q8_0, 4.5e-3),
    ("fp8-blocks", Q8_0, 4.5e-3),
    ("compressed-4", Q4_0, 0.0),
    ("compressed-4-zeros", Q4_1, 1e-3),
    ("compressed-8", Q8_0, 0.0),
    ("compressed-int8", Q8_0, 4.5e-3),
    ("compressed-fp8", Q8_0, 4.5e-3),
];

#[test]
fn each_scheme_gives_the_weights_that_its_quantiser_means() {
    for (scheme, dtype, tolerance) in SCHEMES {
        let [model, twin] = ["", "-twin"].map(|end| open(data(&format!("quantized/{scheme}{end}"))).unwrap());
        assert_eq!(Vec::from_iter(model.names()), Vec::from_iter(twin.names()), "{scheme}");
        for name in twin.names().filter(|name| name.contains("_proj")) {
            let [got, want] = [&model, &twin].map(|checkpoint| checkpoint.tensor(name).unwrap());
            assert_eq!((got.dtype(), got.shape()), (dtype, want.shape()), "{scheme}, {name}");
            let errors = got.to_f32().into_iter().zip(want.to_f32()).map(|(got, want)| (got - want).abs());
            let worst = errors.fold(0.0, f32::max) / want.largest();
            assert!(worst <= tolerance, "{scheme}, {name}: {worst}");
        }
    }
}

fn with(scheme: &str, key: &str, value: Value) -> TempDir {
    let folder = copy(&format!("quantized/{scheme}"));
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["quantization_config"][key] = value;
    fs::write(path, config.to_string()).unwrap();
    folder
}

#[test]
fn other_variants_and_wrong_settings_are_refused() {
    for (scheme, key, value, cause) in [
        ("awq", "quant_method", json!("bitsandbytes"), "bitsandbytes"),
        ("awq", "version", json!("gemv"), "awq with gemv"),
        ("awq", "quant_method", json!("gptq"), "not those of a matrix in gptq"),
        ("awq", "quant_method", json!("fp8"), "not those of a matrix in fp8"),
        ("gptq", "bits", json!(3), "gptq with 3 bits"),
        ("gptq", "bits", json!(8), "not those of a matrix"),
        ("gptq", "checkpoint_format", json!("marlin"), "marlin"),
        ("compressed-4", "format", json!("nvfp4-pack-quantized"), "nvfp4"),
        ("compressed-4", "transform_config", json!({"config_groups": {}}), "transforms"),
    ] {
        assert_refused(open(with(scheme, key, value)), &[cause]);
    }
    let folder = with("gptq-zeros", "sym", json!(true));
    assert_refused(open(&folder).unwrap().tensor("model.layers.0.mlp.up_proj.weight"), &["symmetric"]);
}

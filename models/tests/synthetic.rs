use std::fs;
use std::process::Command;

use portfire_formats::{DType, synthetic};
use portfire_models::SHAPES;
use tempfile::TempDir;

use crate::support::{assert_refused, data, open};

const TYPES: [&str; 4] = ["f16", "q8_0", "q4_0", "q4_k_m"];

#[test]
fn sizes_are_those_that_the_gguf_package_writes() {
    for (shape, sizes) in [
        ("llama-3.2-1b", [2_471_773_120, 1_313_260_480, 763_106_240, 799_871_936]),
        ("llama-2-7b", [13_477_381_536, 7_160_366_496, 3_825_083_808, 4_080_280_992]),
        ("llama-3-8b", [16_061_072_800, 8_532_952_480, 4_653_393_312, 4_912_915_872]),
        ("llama-2-13b", [26_032_580_192, 13_830_596_192, 7_365_111_392, 7_865_232_992]),
    ] {
        assert_eq!(
            TYPES.map(|quant| synthetic::size(&format!("{shape}:{quant}"), SHAPES).unwrap()),
            sizes,
            "{shape}"
        );
    }
}

#[test]
fn every_mix_has_llama_quantizes_types_and_centred_weights_of_a_trained_size() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let expected = [[DType::F16; 2], [DType::Q8_0; 2], [DType::Q4_0; 2], [DType::Q6K, DType::Q4K]];
    for (quant, dtypes) in TYPES.into_iter().zip(expected) {
        let spec = format!("smollm2-135m:{quant}");
        synthetic::write(&spec, SHAPES, &path, |_, _| ()).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().len(), synthetic::size(&spec, SHAPES).unwrap());
        let (model, real) = (open(&path).unwrap(), open(data(&format!("smollm2-{quant}.gguf"))).unwrap());
        assert_eq!(model.names().collect::<Vec<_>>(), real.names().collect::<Vec<_>>());
        for name in real.names() {
            let [ours, theirs] = [&model, &real].map(|file| file.info(name).unwrap());
            assert_eq!((&ours.shape, ours.dtype), (&theirs.shape, theirs.dtype), "{name} in {quant}");
        }
        assert_eq!(model.tensor("model.norm.weight").unwrap().to_f32(), [1.0; 576]);
        for (layer, dtype) in [29, 3].into_iter().zip(dtypes) {
            let tensor = model.tensor(&format!("model.layers.{layer}.mlp.down_proj.weight")).unwrap();
            let weights = tensor.to_f32();
            let moment =
                |n| weights.iter().map(|&w| f64::from(w).powi(n)).sum::<f64>() / weights.len() as f64;
            let (mean, size) = (moment(1), moment(2).sqrt());
            assert_eq!(tensor.dtype(), dtype);
            assert!(mean.abs() < 2e-4 && (0.018..0.022).contains(&size), "{dtype}: {mean}, {size}");
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_spec_always_gives_the_same_file_and_llama_cpp_runs_it() {
    let folder = TempDir::new().unwrap();
    let [first, second] = ["first.gguf", "second.gguf"].map(|name| folder.path().join(name));
    synthetic::write("smollm2-135m:q4_k_m", SHAPES, &first, |_, _| ()).unwrap();
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    one_thread.install(|| synthetic::write("SmolLM2-135M:Q4_K_M", SHAPES, &second, |_, _| ())).unwrap();
    assert!(fs::read(&first).unwrap() == fs::read(second).unwrap());
    let mut bench = Command::new(data("../llama/bin/llama-bench"));
    bench.args(["-p", "0", "-n", "1", "-r", "1", "-t", "1", "-m"]).arg(first);
    let output = bench.output().expect("scripts/test-data installs llama-bench");
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_bad_spec_lists_the_known_ones_and_a_bad_path_is_named() {
    for spec in ["", "llama-2-7b", "llama-2-7b:q2_k", "gpt:q4_0"] {
        assert_refused(synthetic::size(spec, SHAPES), &[spec, "llama-2-13b", "q4_k_m"]);
    }
    let folder = TempDir::new().unwrap();
    assert_refused(
        synthetic::write("smollm2-135m:q4_0", SHAPES, &folder.path().join("no/m.gguf"), |_, _| ()),
        &["no/m.gguf"],
    );
}

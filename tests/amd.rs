//! Simulated AMD cards: every kernel through AMD's own compiler, and run on a model of the hardware.
//! The ignored tests take longer than CI allows for: `scripts/test -- --ignored` runs them.

use std::process::Command;

use burn::tensor::{DType, Device, Tensor};
use serde_json::json;

use crate::agreement::{assert_selftest_passes, tiny_llama3_and_mistral};
use crate::support::{On, Ran, data, exactly, expected, repository, run};

/// The self-test launches every kind of kernel, and the model adds its own variants. Each is compiled for
/// every target of `target`'s generation.
fn selftest_and_machine_code(target: &'static str) {
    let (on, record) = (On::Amd(target), tempfile::tempdir().unwrap());
    assert_selftest_passes(on.portfire("selftest").env("HIP_DOUBLE_RECORD", record.path()));
    let mut check = Command::new(repository().join("scripts/check-amd-code"));
    check.arg(record.path()).args([
        "--expect",
        "matrix_matrix=v_wmma",
        "--expect",
        "prefill_attention=v_wmma",
    ]);
    print!("{}", run(check.args(["--expect", "quantized_vector=v_dot4"]), "").ok());
}

#[test]
fn rdna3_selftest_and_machine_code() {
    selftest_and_machine_code("gfx1100");
}

#[test]
fn rdna4_selftest_and_machine_code() {
    selftest_and_machine_code("gfx1201");
}

#[test]
#[ignore = "slow"]
fn selftest_on_other_targets() {
    for target in ["gfx1103", "gfx1030", "gfx942"] {
        assert_selftest_passes(&mut On::Amd(target).portfire("selftest"));
    }
}

#[test]
#[ignore = "slow"]
fn tiny_models_on_an_integrated_card() {
    On::Amd("gfx1103").test(tiny_llama3_and_mistral);
}

fn smollm2_gives_the_cpus_tokens(on: On) {
    let prompt = expected("smollm2").cases.remove(0).prompt_tokens;
    let [card, cpu] =
        [on, On::Cpu].map(|on| on.load("smollm2").generate(&prompt, &exactly(8)).unwrap().tokens);
    assert_eq!(card, cpu);
}

#[test]
#[ignore = "slow"]
fn smollm2_on_rdna3() {
    On::Amd("gfx1100").test(smollm2_gives_the_cpus_tokens);
}

#[test]
#[ignore = "slow"]
fn smollm2_on_rdna4() {
    On::Amd("gfx1201").test(smollm2_gives_the_cpus_tokens);
}

fn generate(cards: &'static str, flags: &str, model: &str, environment: &[(&str, &str)]) -> Ran {
    let mut command =
        On::Amd(cards).portfire(&format!("generate --json --max-tokens 1 --token-ids 1 {flags}"));
    run(command.args(["-m", &data(model)]).envs(environment.iter().copied()), "")
}

#[test]
fn auto_takes_the_discrete_card() {
    let ran = generate("gfx1103,gfx1201", "", "tiny-mistral", &[]);
    assert_eq!(ran.json()["device"], "hip:1");
    ran.says(&["using hip:1", "gfx1201"]);

    let survey = run(&mut On::Amd("gfx1103,gfx1201").portfire("doctor --json"), "").json();
    assert_eq!((&survey["auto"], &survey["devices"][0]["kind"]), (&json!("hip:1"), &json!("integrated")));
    assert!(run(&mut On::Amd("gfx1103,gfx1201").portfire("doctor"), "").ok().contains("RDNA4 WMMA"));
}

#[test]
fn an_unknown_target_is_explained() {
    generate("gfx906", "--device hip", "tiny-mistral", &[]).fails(&["gfx906"]);
    let ran = generate("gfx906", "", "tiny-mistral", &[]);
    assert_ne!(ran.json()["device"], "hip:0");
    ran.says(&["gfx906"]);
    assert!(!ran.err.contains("HSA_OVERRIDE"));
}

#[test]
fn what_does_not_fit_is_shrunk_or_refused_before_loading() {
    generate("gfx1201:256MiB", "", "smollm2", &[]).fails(&[
        "does not fit on hip:0",
        "the weights take",
        "--quant",
    ]);
    generate("gfx1201", "--gpu-memory 140MiB --context 50000", "tiny-mistral", &[])
        .fails(&["140.00 MiB", "50000 tokens"]);
    let ran = generate("gfx1201", "--gpu-memory 500MiB", "smollm2", &[]);
    ran.ok();
    ran.says(&["the context is ", "not 8192"]);
}

#[test]
fn a_failed_allocation_is_an_error() {
    for limit in ["1MiB", "200MiB"] {
        generate("gfx1201", "", "smollm2", &[("HIP_DOUBLE_ALLOCATION_LIMIT", limit)])
            .fails(&["out of memory"]);
    }
}

/// As a user's model would call it.
fn burns_own_product(on: On) {
    // Finds ROCm, as any use of the library does.
    drop(on.load("tiny-mistral"));
    for dtype in [DType::F32, DType::F16] {
        let a = Tensor::<2>::full([128, 128], 0.5, &Device::rocm(0)).cast(dtype);
        let product = a.clone().matmul(a.transpose()).cast(DType::F32).into_data();
        assert!(product.iter::<f32>().all(|value| value == 32.0), "{dtype:?}");
    }
}

#[test]
fn burns_own_product_on_rdna3() {
    On::Amd("gfx1100").test(burns_own_product);
}

#[test]
fn burns_own_product_on_rdna4() {
    On::Amd("gfx1201").test(burns_own_product);
}

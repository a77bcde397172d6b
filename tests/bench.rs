//! What `bench` reports. No test here judges a speed.

use serde_json::{Value, json};

use crate::support::{On, data, on_cpu, run};

fn column(rows: &Value, keys: &[&str]) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| keys.iter().map(|&key| row[key].clone()).collect::<Value>())
        .collect()
}

#[test]
fn lists_sweep_the_tests() {
    let rows = run(
        &mut on_cpu(
            "bench --json --runs 2 --prefill 8,40 --decode 4 --depth 0,33 --batch 1,3",
            "tiny-llama3",
        ),
        "",
    )
    .json();
    let want = json!([
        ["prefill", 8, 0, 1],
        ["prefill", 8, 33, 1],
        ["prefill", 40, 0, 1],
        ["prefill", 40, 33, 1],
        ["decode", 4, 0, 1],
        ["decode", 4, 33, 1],
        ["decode", 4, 0, 3],
        ["decode", 4, 33, 3],
    ]);
    assert_eq!(column(&rows, &["test", "tokens", "depth", "batch"]), want);
    for row in rows.as_array().unwrap() {
        assert_eq!(
            ["engine", "device", "model"].map(|key| row[key].as_str().unwrap()),
            ["portfire", "cpu", "tiny-llama3"]
        );
        assert!(
            row["tokens_per_second"].as_f64().unwrap() > 0.0
                && row["peak_memory_bytes"].as_u64().unwrap() > 0
        );
    }
}

#[test]
fn a_simulated_card_is_checked_against_the_cpu_and_its_speed_is_withheld() {
    let mut command =
        On::Amd("gfx1201").portfire("bench --json --runs 1 --prefill 0 --decode 2 --devices cpu,hip,cuda:99");
    let ran = run(command.args(["-m", &data("tiny-mistral")]), "");
    ran.fails(&["cuda:99"]);
    let rows: Value = serde_json::from_str(&ran.out).unwrap();
    assert_eq!(
        column(&rows, &["device", "simulated", "agrees_with_cpu"]),
        json!([["cpu", false, null], ["hip:0", true, true]])
    );
    assert!(rows[1]["tokens_per_second"].is_null() && rows[1]["logit_difference"].as_f64().unwrap() < 0.04);
}

#[test]
fn a_synthetic_model_beside_llama_cpp_saved_merged_and_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = On::Cpu
        .portfire("bench --json --runs 1 --prefill 0 --decode 2 --devices cpu --synthetic smollm2-135m:q4_0");
    command.arg("--keep").arg(folder.path());
    let saved = run(command.args(["--peer", &data("../llama/bin/llama-bench")]), "").ok();
    assert!(folder.path().join("smollm2-135m-q4_0.gguf").is_file());
    std::fs::write(folder.path().join("first.json"), saved).unwrap();
    let saved = run(
        &mut on_cpu("bench --json --runs 1 --prefill 4 --decode 0 --kernels fused,plain", "tiny-llama3"),
        "",
    )
    .ok();
    std::fs::write(folder.path().join("second.json"), saved).unwrap();

    let table =
        run(On::Cpu.portfire("bench --merge first.json second.json --plot all.svg").current_dir(&folder), "")
            .ok();
    let plot = std::fs::read_to_string(folder.path().join("all.svg")).unwrap();
    for part in ["smollm2-135m:q4", "llama.cpp", "decode 2", "tiny-llama3", "plain", "prefill 4"] {
        assert!(table.contains(part) && plot.contains(part), "no {part} in:\n{table}");
    }
}

#[test]
fn a_device_is_timed_once() {
    let mut command = On::Cpu.portfire("bench --json --runs 1 --prefill 0 --decode 2 --devices cpu,cpu");
    let ran = run(command.args(["-m", &data("tiny-llama3")]), "");
    assert_eq!(column(&ran.json(), &["device"]), json!([["cpu"]]));
    assert!(!ran.err.contains("measured twice"), "{}", ran.err);
}

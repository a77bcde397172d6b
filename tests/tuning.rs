//! `tune`, the shapes that `doctor` shows, and `report`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{On, Ran, data, expected, on_cpu, run};

#[test]
fn a_tuning_is_saved_and_used_and_a_bad_one_is_replaced() {
    let cache = TempDir::new().unwrap();
    let portfire = |words: &str| -> Ran {
        let mut command =
            On::Amd("gfx1201").portfire(&words.replace("MODEL", &data("tiny-wide-q4_k_m.gguf")));
        run(command.env("XDG_CACHE_HOME", cache.path()), "")
    };
    let kernels = || portfire("doctor --json").json()["kernels"].take();
    let defaults = kernels();
    assert!(defaults["origin"].as_str().unwrap().contains("not been tuned"), "{defaults}");

    let table = portfire("tune -m MODEL").ok();
    assert!(
        table.matches('*').count() == 5 && !table.contains("not usable") && !table.contains(" ms"),
        "{table}"
    );
    let path = fs::read_dir(cache.path().join("portfire/tuning")).unwrap().next().unwrap().unwrap().path();
    let mut saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    saved["shapes"]["decode product"] = json!("a cube for every few rows");
    fs::write(&path, saved.to_string()).unwrap();
    assert_eq!(kernels()["shapes"][0], json!(["decode product", "a cube for every few rows"]));
    let case = expected("tiny-wide-q4_k_m").cases.remove(0);
    let ids: Vec<_> = case.prompt_tokens.iter().map(u32::to_string).collect();
    let generate =
        format!("generate --json --temperature 0 --max-tokens 2 -m MODEL --token-ids {}", ids.join(","));
    assert_eq!(portfire(&generate).json()["tokens"], json!(case.tokens[..2]));

    let changed = |key: &str, value| {
        let mut saved = saved.clone();
        saved[key] = value;
        saved.to_string()
    };
    for (text, cause) in [
        (changed("driver", json!("HIP 1.0")), "another driver"),
        (changed("kernels", json!("0")), "other kernels"),
        (changed("shapes", json!({"prefill product": "planes 9, rows 9, tokens 9"})), "damaged"),
        (saved.to_string()[..40].into(), "damaged"),
    ] {
        fs::write(&path, text).unwrap();
        let shown = kernels();
        assert!(shown["origin"].as_str().unwrap().contains(cause), "{shown}");
        assert_eq!(shown["shapes"], defaults["shapes"]);
    }
    portfire("tune -m MODEL").ok();
    assert_eq!(kernels()["origin"], "as tuned");
}

#[test]
fn the_cpu_has_nothing_to_tune() {
    assert!(run(&mut on_cpu("tune", "tiny-mistral"), "").ok().contains("nothing to tune"));
    run(&mut on_cpu("tune", "no-such-model"), "").fails(&["no-such-model"]);
}

#[test]
fn doctor_names_slow_paths_and_limits() {
    let doctor = |card, limits| run(On::Amd(card).portfire("doctor").env("PORTFIRE_LIMITS", limits), "").ok();
    assert!(!doctor("gfx1151", "").contains("Slow"));
    assert!(
        doctor("gfx1030", "").contains("Slow: prefill and batches use no matrix cores: that takes RDNA3")
    );
    assert!(doctor("gfx1151", "GeForce").contains("Slow: PORTFIRE_LIMITS holds it to a GeForce's means"));
    assert!(doctor("gfx1151", "small").contains("must be geforce or radeon"));
}

#[test]
fn a_report_needs_no_gpu_has_no_personal_path_and_merges() {
    let folder = TempDir::with_prefix("personal").unwrap();
    let (rocm, path) = (folder.path().join("lib"), folder.path().join("report.json"));
    fs::create_dir(&rocm).unwrap();
    fs::write(rocm.join("libamdhip64.so.5"), "").unwrap();
    let portfire = |words| {
        let mut command = On::Cpu.portfire(words);
        command.env("ROCM_PATH", folder.path());
        command
    };
    assert!(run(&mut portfire("doctor"), "").ok().contains("personal"));
    run(portfire("report --device cpu --output").arg(&path), "").ok();

    let text = fs::read_to_string(&path).unwrap();
    assert!(
        text.contains("is too old") && text.contains(" passed, 0 failed") && !text.contains("personal"),
        "{text}"
    );
    let rows = run(portfire("bench --json --merge").arg(&path), "").json();
    assert!(rows[1]["test"] == "decode" && rows[1]["tokens_per_second"].as_f64() > Some(0.0), "{rows}");
    run(portfire("report --output").arg(folder.path().join("missing/report.json")), "").fails(&["missing"]);
}

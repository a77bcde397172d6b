//! A process keeps the drivers that it loads, so each case runs [`report`] in a process of its own.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use portfire_devices::{Survey, choose};
use serde_json::{Value, json};
use tempfile::TempDir;

const REQUEST: &str = "PORTFIRE_TEST_REQUEST";
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[test]
#[ignore = "the other tests run it"]
fn report() {
    let chosen = choose(&env::var(REQUEST).unwrap_or("auto".into()).parse().unwrap());
    let mut report = match chosen {
        Ok(card) => {
            let (kernels, free) = (card.kernels(), card.free_memory());
            let pinned = card.pin(4096).map(|mut pinned| pinned.bytes_mut().len());
            json!({"device": card.to_string(), "card": card, "kernels": kernels, "free": free, "pinned": pinned})
        }
        Err(error) => json!({"error": error.to_string()}),
    };
    report["cuda_path"] = env::var("CUDA_PATH").ok().into();
    // SAFETY: this is how cudarc asks for NVRTC.
    report["nvrtc_loads"] = unsafe { libloading::Library::new("libnvrtc.so.12") }.is_ok().into();
    let survey = Survey::take();
    report["survey"] = json!(survey);
    println!("{survey}\n{report}");
}

/// Runs [`report`] through `wrapper`.
fn outcome(wrapper: &mut Command, request: &str) -> Value {
    wrapper.arg(env::current_exe().unwrap()).args(["--exact", "drivers::report", "--ignored", "--nocapture"]);
    let output = wrapper.env(REQUEST, request).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    serde_json::from_str(text.lines().find(|line| line.starts_with('{')).unwrap()).unwrap()
}

/// With this machine's own GPUs out of sight.
fn on_amd(cards: &str) -> Command {
    let mut command = Command::new(format!("{ROOT}/scripts/on-amd"));
    command.arg(cards).env("CUDA_VISIBLE_DEVICES", "").env("VK_DRIVER_FILES", "none");
    command
}

#[track_caller]
fn assert_says(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(part)), "{text} does not say '{part}'");
}

#[test]
fn auto_takes_the_discrete_radeon() {
    let found = outcome(&mut on_amd("gfx1103:8GiB,gfx1201:2GiB"), "auto");
    assert_eq!((&found["device"], &found["survey"]["auto"]), (&json!("hip:1"), &json!("hip:1")));
    assert_eq!((&found["card"]["target"], &found["card"]["simulated"]), (&json!("gfx1201"), &json!(true)));
    assert_eq!(found["kernels"], "RDNA4 WMMA and v_dot4");
    assert_eq!(found["free"], 2_u64 << 30);
}

#[test]
fn an_integrated_card_has_no_more_than_the_host() {
    // A card that offered more than the host's whole memory would have a carve-out.
    let mebibytes = outcome(&mut on_amd("none"), "cpu")["card"]["memory"].as_u64().unwrap() >> 20;
    let found = outcome(&mut on_amd(&format!("gfx1103:{mebibytes}MiB")), "hip");
    assert!((1..mebibytes << 20).contains(&found["free"].as_u64().unwrap()));
}

#[test]
fn an_unknown_target_is_explained() {
    assert_says(&outcome(&mut on_amd("gfx906"), "hip")["error"], "does not know the target gfx906");
    let found = outcome(&mut on_amd("gfx906"), "auto");
    assert_eq!(found["device"], "cpu");
    assert!(found["survey"]["problems"].to_string().contains("--device vulkan"));
}

#[test]
fn rocm_with_no_card_or_too_old_is_explained() {
    assert_says(&outcome(&mut on_amd("none"), "hip")["error"], "cannot use hip: ");
    let mut old = on_amd("gfx1100");
    assert_says(&outcome(old.env("HIP_DOUBLE_VERSION", "50731921"), "hip")["error"], "HIP 5.7 is too old");
}

#[test]
fn a_broken_install_gives_way_to_one_with_only_versioned_names() {
    let (broken, conda) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for name in ["libamdhip64.so", "libhiprtc.so"] {
        fs::write(broken.path().join(name), "not a library").unwrap();
    }
    let script = r#"mkdir "$GOOD/lib"
        for name in amdhip64 hiprtc; do ln -s "$ROCM_PATH/lib/lib$name.so" "$GOOD/lib/lib$name.so.7"; done
        ROCM_PATH=$BROKEN HIP_PATH=$GOOD exec "$@""#;
    let mut command = on_amd("gfx1100");
    command.args(["sh", "-c", script, "sh"]).env("BROKEN", broken.path()).env("GOOD", conda.path());
    assert_eq!(outcome(&mut command, "hip")["card"]["simulated"], true);
}

#[test]
fn lavapipe_is_taken_only_by_name() {
    let found = outcome(&mut Command::new(format!("{ROOT}/scripts/on-lavapipe")), "vulkan");
    assert_eq!((&found["device"], &found["card"]["kind"]), (&json!("vulkan:0"), &json!("software")));
    assert!(found["free"].as_u64().unwrap() > 0);
    assert_ne!(found["survey"]["auto"], "vulkan:0");
}

/// A stand-in driver, and NVRTC and headers as Python's packages lay them out. Returns the headers' root too.
fn on_nvidia(driver: u32, compiler: u32, capability: u32, variables: &[(&str, &str)]) -> (Value, String) {
    let home = TempDir::new().unwrap();
    let packages = home.path().join("lib/python3.12/site-packages/nvidia");
    let create = |path: &Path| fs::create_dir_all(path.parent().unwrap()).unwrap();
    for (folder, name) in [(home.path(), "libcuda.so"), (&packages.join("cuda_nvrtc/lib"), "libnvrtc.so.12")]
    {
        create(&folder.join(name));
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}"), "-o"]).arg(folder.join(name));
        cc.args([
            format!("-DDRIVER={driver}"),
            format!("-DCOMPILER={compiler}"),
            format!("-DCAPABILITY={capability}"),
        ]);
        assert!(cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda.c")).status().unwrap().success());
    }
    let headers = packages.join("cuda_runtime");
    for header in ["include/cuda_fp16.h", "include/crt/mma.h"].map(|name| headers.join(name)) {
        create(&header);
        fs::write(header, "").unwrap();
    }
    let mut command = Command::new("env");
    command.env("LD_LIBRARY_PATH", home.path()).env("VIRTUAL_ENV", home.path());
    // The first puts this NVRTC before any that the machine has; the second leads CubeCL astray.
    command.env("CUDA_HOME", packages.join("cuda_nvrtc")).env("CUDA_PATH", home.path().join("gone"));
    (outcome(command.envs(variables.iter().copied()), "cuda"), headers.display().to_string())
}

#[test]
fn choosing_an_nvidia_card_leaves_nvrtc_and_its_headers_within_reach() {
    let (found, headers) = on_nvidia(13_990, 12_080, 90, &[]);
    assert_eq!((&found["device"], &found["card"]["target"]), (&json!("cuda:0"), &json!("sm_90")));
    assert_eq!((&found["kernels"], &found["free"]), (&json!("tensor cores and dp4a"), &json!(5_u64 << 30)));
    assert_eq!((&found["card"]["name"], &found["pinned"]), (&json!("Stand-in"), &json!(4096)));
    assert_eq!((&found["nvrtc_loads"], &found["cuda_path"]), (&json!(true), &json!(headers)));
}

#[test]
fn a_driver_compiler_and_card_that_do_not_suit_are_explained() {
    assert_says(&on_nvidia(11_080, 12_080, 90, &[]).0["error"], "the driver is too old");
    assert_says(&on_nvidia(12_000, 12_080, 90, &[]).0["error"], "is newer than the driver");
    assert_says(&on_nvidia(13_990, 12_080, 990, &[]).0["error"], "cannot compile for sm_990");
}

#[test]
fn a_driver_that_does_not_start_is_explained() {
    // The codes are those of cuda.h.
    let causes =
        [("34", "stub"), ("100", "no card"), ("803", "different versions"), ("999", "ERROR_UNKNOWN")];
    for (code, cause) in causes {
        assert_says(&on_nvidia(13_990, 12_080, 90, &[("CUDA_FAILURE", code)]).0["error"], cause);
    }
}

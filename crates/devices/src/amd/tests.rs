use std::path::{Path, PathBuf};

use super::*;
use crate::fakes::Tree;

fn folders(tree: &Tree) -> Vec<PathBuf> {
    installs(&tree.places).iter().map(|install| tree.within(&install.folder)).collect()
}

fn problem_of(files: &[&str]) -> String {
    load_first(&installs(&Tree::new(files, &[]).places)).unwrap_err().what
}

#[test]
fn each_kind_of_install_is_found_under_a_plain_or_a_versioned_name() {
    let debian = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let kinds = [
        ("data/rocm/lib", Some(("ROCM_PATH", "data/rocm"))),
        ("data/hip/lib64", Some(("HIP_PATH", "data/hip"))),
        ("data/libraries", Some(("LD_LIBRARY_PATH", "data/libraries"))),
        ("opt/rocm/lib", None),
        ("opt/rocm/lib", Some(("ROCM_PATH", "gone"))),
        ("opt/rocm/core-7.10/lib", None),
        ("opt/rocm-6.4.1/lib", None),
        (&debian, None),
        ("usr/lib64", None),
        ("conda/envs/work/lib", Some(("CONDA_PREFIX", "conda/envs/work"))),
        ("venv/lib/python3.12/site-packages/_rocm_sdk_core/lib", Some(("VIRTUAL_ENV", "venv"))),
        ("venv/lib/python3.12/site-packages/torch/lib", Some(("VIRTUAL_ENV", "venv"))),
        ("usr/local/lib/python3.11/dist-packages/_rocm_sdk_core/lib", Some(("PATH", "usr/local/bin"))),
        ("me/.local/lib/python3.13/site-packages/_rocm_sdk_core/lib", Some(("HOME", "me"))),
    ];
    for (folder, variable) in kinds {
        for version in ["", ".7", ".6.3.42134-9a63ab0"] {
            let [runtime, compiler] =
                ["amdhip64", "hiprtc"].map(|stem| format!("{folder}/lib{stem}.so{version}"));
            let builtins = format!("{folder}/libhiprtc-builtins.so.8");
            let tree = Tree::new(&[&runtime, &compiler, &builtins], variable.as_slice());
            let [install] = &installs(&tree.places)[..] else { panic!("{runtime} is not found just once") };
            assert_eq!(tree.within(&install.runtime.path), Path::new(&runtime));
            assert_eq!(tree.within(&install.compiler.as_ref().unwrap().path), Path::new(&compiler));
        }
    }
}

#[test]
fn windows_installs_are_found() {
    let kinds = [
        ("sdk/bin", ("HIP_PATH", "sdk")),
        ("Program Files/AMD/ROCm/6.4/bin", ("PROGRAMFILES", "Program Files")),
        ("venv/Lib/site-packages/_rocm_sdk_core/bin", ("VIRTUAL_ENV", "venv")),
    ];
    for (folder, variable) in kinds {
        let files = ["amdhip64_6.dll", "hiprtc0604.dll", "hiprtc-builtins0604.dll"]
            .map(|name| format!("{folder}/{name}"));
        let tree = Tree::new(&files.each_ref().map(String::as_str), &[variable]).on_windows();
        let install = installs(&tree.places).remove(0);
        assert_eq!(tree.within(&install.runtime.path), Path::new(&files[0]));
        assert_eq!(tree.within(&install.compiler.unwrap().path), Path::new(&files[1]));
        assert_eq!(tree.within(&install.companions[0].path), Path::new(&files[2]));
    }
}

#[test]
fn the_environment_of_the_running_program_needs_no_activation() {
    let mut tree = Tree::new(&["venv/lib/python3.12/site-packages/_rocm_sdk_core/lib/libamdhip64.so.7"], &[]);
    assert!(folders(&tree).is_empty());
    tree.places.program = Some(tree.places.path("venv/bin/portfire"));
    assert_eq!(folders(&tree).len(), 1);
}

#[test]
fn a_named_install_comes_first_and_then_the_newest() {
    let order = ["mine/lib", "opt/rocm-6.10.0/lib", "opt/rocm-6.4.1/lib", "usr/lib64"];
    let files = order.map(|folder| format!("{folder}/libamdhip64.so.6"));
    let tree = Tree::new(&files.each_ref().map(String::as_str), &[("ROCM_PATH", "mine")]);
    assert_eq!(folders(&tree), order.map(PathBuf::from));
}

#[test]
fn headers_are_found_above_a_multiarch_folder() {
    let runtime = format!("usr/lib/{}-linux-gnu/libamdhip64.so.6", std::env::consts::ARCH);
    let tree = Tree::new(&[&runtime, "usr/include/hip/hip_bf16.h"], &[]);
    assert_eq!(tree.within(&installs(&tree.places)[0].include), Path::new("usr/include"));
}

#[test]
fn an_install_that_will_not_do_says_why() {
    let old = problem_of(&["usr/lib/libamdhip64.so", "usr/lib/libamdhip64.so.5.7.31921"]);
    assert!(old.ends_with("usr/lib is too old (HIP 5.7.31921)"), "{old}");
    assert!(problem_of(&["opt/rocm/lib/libamdhip64.so.6.2.41134"]).contains("too old"));
    assert!(problem_of(&["opt/rocm/lib/libamdhip64.so.6"]).contains("lacks its compiler library, hiprtc"));
    let damaged = problem_of(&["opt/rocm/lib/libamdhip64.so.7", "opt/rocm/lib/libhiprtc.so.7"]);
    assert!(damaged.contains("cannot be loaded"), "{damaged}");
}

#[test]
fn a_missing_or_forbidden_kfd_has_its_own_fix() {
    let failure = |files| kfd_failure(&Tree::new(files, &[]).places);
    assert_eq!(failure(&[]), Some(io::ErrorKind::NotFound));
    assert_eq!(failure(&["dev/kfd"]), None);
    assert_eq!(failure(&["dev/dxg"]), None);

    assert!(no_card(100, Some(io::ErrorKind::NotFound)).fix.contains("--device /dev/kfd"));
    let forbidden = no_card(100, Some(io::ErrorKind::PermissionDenied));
    assert!(forbidden.what.contains("no access to /dev/kfd") && forbidden.fix.contains("render"));
    assert!(no_card(100, None).fix.contains("HIP_VISIBLE_DEVICES"));
}

#[test]
fn only_targets_that_cubecl_and_the_kernels_know_are_usable() {
    let known = [
        ("gfx1201", 32, Some("RDNA4 WMMA and v_dot4")),
        ("gfx1151", 32, Some("RDNA3 WMMA and v_dot4")),
        ("gfx1100", 32, Some("RDNA3 WMMA and v_dot4")),
        ("gfx1030", 32, Some("portable tiles and v_dot4")),
        ("gfx942", 64, Some("portable tiles and v_dot4")),
        ("gfx1010", 32, None),
    ];
    for (target, wave, instructions) in known {
        assert_eq!((card_problem(target, wave, OLDEST), kernels(target)), (None, instructions));
    }
    for target in ["gfx803", "gfx900", "gfx906", "gfx90c", "gfx950", "gfx1250", "gfx1300", ""] {
        let problem = card_problem(target, 64, [7, 0]).unwrap();
        assert!(
            problem.what.ends_with(&format!("target {target}")) && problem.fix.contains("--device vulkan")
        );
    }
    assert!(card_problem("gfx1100", 64, [7, 0]).unwrap().what.contains("64 lanes"));
}

use std::path::Path;

use super::toolkit::{headers, toolkits};
use crate::fakes::Tree;

#[test]
fn each_kind_of_install_gives_its_compiler_and_headers() {
    let debian = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let [nvrtc, runtime, cu13, cu13_lib] = ["cuda_nvrtc/lib", "cuda_runtime", "cu13", "cu13/lib"]
        .map(|folder| format!("venv/lib/python3.12/site-packages/nvidia/{folder}"));
    // The compiler's folder, the headers' root, what names them, and whether CubeCL finds the headers.
    let kinds = [
        ("sdk/lib64", "sdk", Some(("CUDA_PATH", "sdk")), true),
        ("sdk/lib64", "sdk", Some(("CUDA_HOME", "sdk")), false),
        ("usr/local/cuda/lib64", "usr/local/cuda", None, true),
        ("usr/local/cuda/lib64", "usr/local/cuda", Some(("CUDA_PATH", "gone")), false),
        ("usr/local/cuda-12.8/lib64", "usr/local/cuda-12.8", None, false),
        ("opt/cuda/lib64", "opt/cuda", None, true),
        (&debian, "usr", None, false),
        ("conda/lib", "conda/targets/x86_64-linux", Some(("CONDA_PREFIX", "conda")), false),
        (&nvrtc, &runtime, Some(("VIRTUAL_ENV", "venv")), false),
        (&cu13_lib, &cu13, Some(("VIRTUAL_ENV", "venv")), false),
    ];
    for (folder, root, variable, known) in kinds {
        let [compiler, builtins, other] =
            ["libnvrtc.so.12", "libnvrtc-builtins.so.12.8", "libnvrtc.alt.so.13"]
                .map(|name| format!("{folder}/{name}"));
        let tree = Tree::new(
            &[&compiler, &builtins, &other, &format!("{root}/include/cuda_fp16.h")],
            variable.as_slice(),
        );
        let [toolkit] = &toolkits(&tree.places)[..] else { panic!("{compiler} is not found just once") };
        assert_eq!(tree.within(&toolkit.compiler.path), Path::new(&compiler));
        assert_eq!(toolkit.builtins.as_ref().unwrap().version, [12, 8]);
        let found = headers(&tree.places, &toolkit.compiler.path, 12).unwrap();
        assert_eq!((&*tree.within(&found.root), found.known_to_cubecl), (Path::new(root), known));
    }
}

#[test]
fn the_windows_toolkit_is_found() {
    let root = "Program Files/NVIDIA GPU Computing Toolkit/CUDA/v13.0";
    let files = [&*format!("{root}/bin/x64/nvrtc64_130_0.dll"), &format!("{root}/include/cuda_fp16.h")];
    let tree = Tree::new(&files, &[("PROGRAMFILES", "Program Files")]).on_windows();
    let compiler = toolkits(&tree.places).remove(0).compiler.path;
    assert_eq!(tree.within(&compiler), Path::new(files[0]));
    assert_eq!(tree.within(&headers(&tree.places, &compiler, 13).unwrap().root), Path::new(root));
}

#[test]
fn the_wheels_extra_is_found_with_no_variable() {
    for (packages, compiler, windows) in [
        ("venv/lib/python3.12/site-packages", "lib/libnvrtc.so.13", false),
        ("venv/Lib/site-packages", "bin/x86_64/nvrtc64_130_0.dll", true),
    ] {
        let files = [compiler, "include/cuda_fp16.h"].map(|file| format!("{packages}/nvidia/cu13/{file}"));
        let mut tree = Tree::new(&files.each_ref().map(String::as_str), &[]);
        (tree.places.windows, tree.places.interpreter_path) = (windows, vec![tree.places.path(packages)]);
        let compiler = toolkits(&tree.places).remove(0).compiler.path;
        assert_eq!(tree.within(&compiler), Path::new(&files[0]));
        assert!(headers(&tree.places, &compiler, 13).unwrap().root.ends_with("cu13"));
    }
}

#[test]
fn headers_are_chosen_by_release_then_completeness_then_nearness() {
    let tree = Tree::new(&[], &[]);
    let compiler = tree.places.path("usr/local/cuda-12.4/lib64/libnvrtc.so.12");
    let root = || headers(&tree.places, &compiler, 12).map(|found| tree.within(&found.root));
    assert_eq!(root(), None);
    tree.write("usr/local/cuda-13.0/include/cuda_fp16.h", "");
    tree.write("usr/local/cuda-12.4/include/cuda_fp16.h", "");
    assert_eq!(root(), Some("usr/local/cuda-12.4".into()));
    tree.write("usr/local/cuda-13.0/include/crt/mma.h", "");
    assert_eq!(root(), Some("usr/local/cuda-13.0".into()));
    tree.write("usr/local/cuda-12.4/include/cuda_runtime_api.h", "#define CUDART_VERSION  12040\r\n");
    assert_eq!(root(), Some("usr/local/cuda-12.4".into()));
}

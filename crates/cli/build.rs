//! CubeCL's compiler registers its types in sections that no code names. MinGW's linker would drop them, and then no
//! kernel compiles.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("TARGET").is_ok_and(|target| target.ends_with("-windows-gnu")) {
        println!("cargo::rustc-link-arg=-Wl,--no-gc-sections");
    }
}

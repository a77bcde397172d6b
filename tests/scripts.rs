//! `scripts/test` on a machine that has only Rust and a C compiler.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::{repository, run};

/// There is no `apt-get` either, so that root too is stopped.
#[test]
fn missing_packages_stop_the_tests_at_once_and_their_installer_is_named() {
    let tools = tempfile::tempdir().unwrap();
    for tool in ["bash", "cargo", "cc", "dirname", "realpath"] {
        let path = run(Command::new("sh").args(["-c", &format!("command -v {tool}")]), "").ok();
        symlink(path.trim_end(), tools.path().join(tool)).unwrap();
    }
    let mut test = Command::new(repository().join("scripts/test"));
    let ran = run(test.env("PATH", tools.path()).env("PORTFIRE_TEST_HOME", tools.path().join("home")), "");
    assert!(ran.code == Some(2) && ran.err.contains("install-test-packages"), "{}", ran.err);
}

//! The Python module, laid out as in its wheel. Its tests are in `tests/python`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{On, PORTFIRE, data, repository, run};

fn pytest(on: On, file: &str) {
    let packages = TempDir::new().unwrap();
    let package = packages.path().join("portfire");
    fs::create_dir(&package).unwrap();
    for source in fs::read_dir(repository().join("python/portfire")).unwrap().map(Result::unwrap) {
        symlink(source.path(), package.join(source.file_name())).unwrap();
    }
    symlink(Path::new(PORTFIRE).with_file_name("libportfire_python.so"), package.join("_native.abi3.so"))
        .unwrap();

    let mut command = on.command(data("../clients/bin/python"));
    command.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]).arg(repository().join(file));
    print!("{}", run(command.env("PYTHONPATH", packages.path()), "").ok());
}

#[test]
fn the_module() {
    pytest(On::Cpu, "tests/python/test_module.py");
}

#[test]
fn on_a_simulated_card() {
    pytest(On::Amd("gfx1201"), "tests/python/test_card.py");
}

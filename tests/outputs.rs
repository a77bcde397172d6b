//! A command leaves a whole file or none, whatever ends it and whoever else writes there.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::Duration;

use tempfile::TempDir;

use crate::support::{On, PORTFIRE, data, on_cpu, run};

fn files_under(folder: &Path) -> Vec<String> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let name = |path: &Path| path.file_name().unwrap().to_string_lossy().into_owned();
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![name(&path)] }).collect()
}

fn send(signal: &str, child: &Child) {
    run(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]), "").ok();
}

/// Starts the command, and stops it while it has a draft under `folder`.
fn caught_writing(command: &mut Command, folder: &TempDir) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while !files_under(folder.path()).iter().any(|name| name.ends_with(".partial")) {
        assert_eq!(child.try_wait().unwrap(), None, "{command:?} made no draft");
        sleep(Duration::from_millis(2));
    }
    send("STOP", &child);
    child
}

fn status_after(signal: &str, command: &mut Command, folder: &TempDir) -> ExitStatus {
    let child = caught_writing(command, folder);
    send(signal, &child);
    send("CONT", &child);
    child.wait_with_output().unwrap().status
}

/// `launcher` becomes the command.
fn quantize(launcher: &str, folder: &TempDir) -> Command {
    let mut command = On::Cpu.command(launcher);
    command.args([PORTFIRE, "quantize", "--quant", "q4_k_m", "-m", &data("smollm2"), "-o"]);
    command.arg(folder.path().join("model.gguf"));
    command
}

#[test]
fn a_signal_leaves_no_draft() {
    let folder = TempDir::new().unwrap();
    let mut bench = On::Cpu.portfire("bench --devices cpu --synthetic llama-3.2-1b:q4_0");
    bench.env("TMPDIR", folder.path());
    // Tests that run under `nohup` would hand on its deafness.
    let mut hearing = Command::new("env");
    hearing.arg("--default-signal=HUP").args(quantize("env", &folder).get_args());
    let mut transcribe = on_cpu("transcribe", "whisper-tiny");
    transcribe.args([&data("speech/long.wav"), "--output-dir", &data(&folder)]);
    let cases = [
        ("INT", quantize("env", &folder), libc::SIGINT),
        ("TERM", quantize("env", &folder), libc::SIGTERM),
        ("HUP", hearing, libc::SIGHUP),
        ("TERM", bench, libc::SIGTERM),
        ("TERM", transcribe, libc::SIGTERM),
    ];
    for (signal, mut command, number) in cases {
        assert_eq!(status_after(signal, &mut command, &folder).signal(), Some(number), "{command:?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "{command:?}");
    }
}

#[test]
fn nohup_outlives_its_terminal() {
    let folder = TempDir::new().unwrap();
    assert!(status_after("HUP", &mut quantize("nohup", &folder), &folder).success());
    assert_eq!(files_under(folder.path()), ["model.gguf"]);
}

#[test]
fn of_two_runs_with_one_output_the_later_to_end_fails() {
    let folder = TempDir::new().unwrap();
    let output = folder.path().join("model.gguf");
    let slow = caught_writing(&mut quantize("env", &folder), &folder);
    let quick = run(
        On::Cpu.portfire("quantize --quant f16").args(["-m", &data("tiny-llama3"), "-o", &data(&output)]),
        "",
    );
    let written = fs::read(&output);
    send("CONT", &slow);
    let slow = slow.wait_with_output().unwrap();
    quick.ok();
    assert!(
        !slow.status.success() && String::from_utf8_lossy(&slow.stderr).contains("exists already"),
        "{slow:?}"
    );
    assert!(fs::read(&output).unwrap() == written.unwrap());
    assert_eq!(files_under(folder.path()), ["model.gguf"]);
}

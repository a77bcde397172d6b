//! `chat`, fed through a pipe.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use crate::support::{On, Ran, data, on_cpu, run};

fn chat(flags: &str, lines: &str) -> Ran {
    run(&mut on_cpu(&format!("chat --temperature 0 {flags}"), "smollm2"), lines)
}

/// What each `/stats` said of the prompt: tokens prefilled, and tokens reused.
fn prefills(ran: &Ran) -> Vec<(usize, usize)> {
    let counts = |line: &str| line.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<_>>();
    ran.err
        .lines()
        .filter(|line| line.contains("prefilled"))
        .map(counts)
        .map(|counts| (counts[0], counts[1]))
        .collect()
}

#[test]
fn a_new_turn_remembers_the_old_and_prefills_only_itself() {
    let ran =
        chat("--max-tokens 30", "My name is Ada.\n/stats\nWhat is my name?\n/stats\n/exit\nNever read.\n");
    let out = ran.ok();
    let lines: Vec<&str> = out.lines().collect();
    assert!(
        lines[lines.len() - 2].contains("Ada") && lines[lines.len() - 1].starts_with("prefill: "),
        "{out}"
    );
    let [(first, 0), (second, reused)] = prefills(&ran)[..] else { panic!("{}", ran.err) };
    assert!(reused > first && second < 20, "{}", ran.err);
}

#[test]
fn reset_and_reload_begin_anew() {
    let question = "What is the capital of France?";
    let lines = format!(
        "Hello.\n/reset\n{question}\n/stats\n/reload {}\n{question}\n/stats\n",
        data("smollm2-q4_0.gguf")
    );
    let ran = chat("--max-tokens 20", &lines);
    assert_eq!(ran.ok().matches("The capital of France is Paris.\n").count(), 2);
    let [(prefilled, reused), (reloaded, 0)] = prefills(&ran)[..] else { panic!("{}", ran.err) };
    assert_eq!(prefilled + reused, reloaded);
}

#[test]
fn a_mistake_does_not_end_the_conversation() {
    let ran = chat("--max-tokens 30", "My name is Ada.\n/nope\n/reload ./missing\n/help\nWhat is my name?\n");
    ran.fails(&["no command /nope", "missing", "2 of the lines failed"]);
    assert!(
        ran.out.contains("/reload [model]") && ran.out.lines().last().unwrap().contains("Ada"),
        "{}",
        ran.out
    );
}

#[test]
fn lines_from_windows_read_the_same() {
    assert_eq!(
        chat("--max-tokens 8", "\u{feff}Hello.\r\n\r\n/exit\r\n").ok(),
        chat("--max-tokens 8", "Hello.\n").ok()
    );
}

#[test]
fn old_turns_give_way_and_a_turn_is_never_cut() {
    let ran = chat(
        "--context 100 --max-tokens 12",
        &("Name a colour.\n".repeat(5) + &"long ".repeat(200) + "\nHello.\n/stats\n"),
    );
    ran.fails(&["dropped the oldest", "but the context holds 100"]);
    let [(prefilled, reused)] = prefills(&ran)[..] else { panic!("{}", ran.err) };
    assert!(prefilled + reused <= 88);
}

#[test]
fn ctrl_c_stops_the_reply_and_not_the_program() {
    let mut command = on_cpu("chat --temperature 0 --ignore-eos --max-tokens 3000", "smollm2-q4_0.gguf");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Count upwards.\n/stats\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(
        Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap().success()
    );

    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let decoded: usize = log.split("cache, ").nth(1).expect(&log).split(' ').next().unwrap().parse().unwrap();
    assert!(output.status.success() && decoded < 2999, "{log}");
}

/// SmolLM2 stands in for it, in a hub cache of the test's own.
#[test]
fn with_no_model_the_default_and_its_size_are_named() {
    let cache = tempfile::tempdir().unwrap();
    let snapshot = cache.path().join("models--unsloth--Qwen3-4B-Instruct-2507-GGUF/snapshots/0");
    std::fs::create_dir_all(&snapshot).unwrap();
    let file = snapshot.join("Qwen3-4B-Instruct-2507-Q4_K_M.gguf");
    std::os::unix::fs::symlink(data("smollm2-q4_k_m.gguf"), file).unwrap();
    let mut command = On::Cpu.portfire("chat --device cpu --temperature 0");
    command.env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1");
    let ran = run(&mut command, "What is the capital of France?\n");
    assert!(ran.ok().contains("Paris"));
    ran.says(&["Qwen3-4B-Instruct-2507", "2.5 GB"]);
}

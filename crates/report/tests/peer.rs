use std::path::{Path, PathBuf};

use portfire_report::{Result, Row, Test, peer};

use crate::{assert_refused, row};

fn data(name: &str) -> PathBuf {
    let folder = std::env::var_os("PORTFIRE_TEST_DATA");
    Path::new(&folder.expect("set PORTFIRE_TEST_DATA to the folder that scripts/test-data prints")).join(name)
}

fn run(gguf: &str, template: &Row) -> Result<Row> {
    peer::run(&data("../llama/bin/llama-bench"), &data(gguf), template)
}

#[test]
fn llama_bench_runs_the_templates_test() {
    for test in [Test::Prefill, Test::Decode] {
        let plain = Row { test, tokens: 2, depth: 3, runs: 2, ..row("portfire", "cpu", -1.0) };
        let ours = Row { kernels: Some("fused".into()), agrees_with_cpu: Some(true), ..plain };
        let theirs = run("tiny-llama3.gguf", &ours).unwrap();
        assert_eq!((theirs.engine.as_str(), theirs.test, theirs.runs), ("llama.cpp", test, 2));
        assert!(theirs.tokens_per_second.unwrap() > 0.0 && theirs.spread.unwrap() >= 0.0);
        assert_eq!((theirs.kernels, theirs.agrees_with_cpu), (None, None));
    }
}

#[test]
fn llama_bench_gets_the_same_cache() {
    let ours = Row { kv_cache: Some("q8_0".into()), tokens: 2, runs: 1, ..row("portfire", "cpu", 1.0) };
    assert_eq!(run("smollm2-q8_0.gguf", &ours).unwrap().kv_cache, ours.kv_cache);
}

#[test]
fn what_llama_bench_cannot_do_is_an_error() {
    let (tiny, cpu) = ("tiny-llama3.gguf", row("portfire", "cpu", 1.0));
    assert_refused(run(tiny, &row("portfire", "cuda:0", 1.0)), &["llama-bench has no CUDA device"]);
    assert_refused(run(tiny, &Row { batch: 32, ..cpu.clone() }), &["llama-bench cannot", "32"]);
    assert_refused(run("a,b.gguf", &cpu), &["a,b.gguf", "comma"]);
    assert_refused(run("absent.gguf", &cpu), &["failed to load", "absent.gguf"]);
    assert_refused(peer::run(&data("absent-bench"), &data(tiny), &cpu), &["absent-bench"]);
}

//! The cache in 8 bits.

use portfire::{Engine, KvCache};

use crate::agreement::assert_agrees;
use crate::on_every_device;
use crate::support::{On, data, on_cpu, repository, run};

fn agrees_with_transformers(on: On) {
    let mut options = on.options();
    options.kv_cache = KvCache::Q8_0;
    assert_eq!(assert_agrees("tiny-mistral", None, &options, 0.2).kernels(), "fused");
}

/// Going by what the memory plan says of a cache that fits nowhere.
fn takes_at_most_55_percent(on: On) {
    let [full, quantized] = [KvCache::F16, KvCache::Q8_0].map(|kv_cache| {
        let mut options = on.options();
        (options.kv_cache, options.context, options.sequences) = (kv_cache, Some(1 << 24), 1024);
        let refusal = Engine::load(&data("smollm2"), &options).err().unwrap().to_string();
        let size = refusal.split(" tokens ").nth(1).unwrap().split_once(" TiB").expect(&refusal).0;
        size.parse::<f64>().unwrap()
    });
    assert!(quantized <= 0.55 * full, "{quantized} TiB against {full}");
}

on_every_device!(agrees_with_transformers, takes_at_most_55_percent);

#[test]
fn raises_perplexity_by_under_one_percent() {
    let [full, quantized] = ["f16", "q8_0"].map(|kind| {
        let mut command = on_cpu(&format!("perplexity --context 256 --kv-cache {kind}"), "smollm2");
        let report = run(command.arg(repository().join("tests/reference/long_prompt.txt")), "").ok();
        report.split_whitespace().find_map(|word| word.parse::<f64>().ok()).expect(&report)
    });
    assert!(quantized != full && quantized < 1.01 * full, "{quantized} against {full}");
    run(&mut on_cpu("generate --prompt a --kv-cache q8_0 --kernels plain", "smollm2"), "").fails(&["plain"]);
}

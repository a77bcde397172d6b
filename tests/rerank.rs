//! Cross-encoders against `sentence-transformers`.

use portfire::Reranker;
use serde::Deserialize;

use crate::on_every_device;
use crate::support::{On, data, on_cpu, recorded, run};

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    query: String,
    documents: Vec<String>,
    scores: Vec<f32>,
}

fn assert_scores(on: On, name: &str, copies: usize) {
    let mut options = on.options();
    options.truncate = true;
    let mut reranker = Reranker::load(&data(name), &options).unwrap();
    for Case { query, documents, scores } in recorded::<Expected>(name).cases {
        let ranked = reranker.rerank(&query, &Vec::from_iter(&documents).repeat(copies)).unwrap();
        assert!(ranked.len() == copies * scores.len() && ranked.is_sorted_by_key(|own| -own.1));
        for (index, score) in ranked {
            let want = scores[index % scores.len()];
            assert!((score - want).abs() <= 0.02, "{name}: document {index} has {score}, not {want}");
        }
    }
}

/// Some pairs are cut, on one side or on both.
fn tiny_rerankers(on: On) {
    assert_scores(on, "tiny-bert-reranker", 1);
    assert_scores(on, "tiny-roberta-reranker", 1);
    assert_scores(on, "tiny-modernbert-reranker", 1);
}

on_every_device!(slow: tiny_rerankers);

/// With more pairs than one batch holds, where that is quick.
fn ms_marco(on: On) {
    assert_scores(on, "ms-marco", if matches!(on, On::Cpu | On::Cuda) { 13 } else { 1 });
}

on_every_device!(real: ms_marco);

#[test]
fn the_command() {
    let rerank = |flags: &str, model: &str, lines: &str| {
        run(on_cpu(&format!("rerank - {flags}"), model).args(["--query", "Who barks?"]), lines)
    };
    let ranked = rerank("--json", "ms-marco", "\u{feff}Cats purr.\r\nDogs bark.").json();
    assert!(ranked[0]["index"] == 1 && ranked[0]["score"].as_f64() > ranked[1]["score"].as_f64(), "{ranked}");
    assert!(rerank("", "ms-marco", "Cats purr.\nDogs\tbark.\n").ok().contains("\t1\tDogs bark.\n"));
    rerank("", "ms-marco", &"word ".repeat(600)).fails(&["text 1 with the query", "512", "--truncate"]);
    rerank("", "minilm", "Text").fails(&["cannot rerank", "`embed`"]);
    run(&mut on_cpu("embed text", "ms-marco"), "").fails(&["cannot embed", "`rerank`"]);
}

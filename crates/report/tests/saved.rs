use std::fs;

use portfire_report::{Result, Row, json, markdown, merge, read, svg};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::{assert_refused, row};

const LEAST: &str = r#"[
{"engine": "portfire", "device": "cpu", "model": "m", "test": "decode", "tokens": 8, "watts": [1, 2.5]}
]"#;

fn read_bytes(bytes: impl AsRef<[u8]>) -> Result<Vec<Row>> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("saved.json"), bytes).unwrap();
    read(folder.path().join("saved.json"))
}

#[test]
fn optional_fields_may_be_missing_and_unknown_ones_are_kept() {
    let rows = read_bytes(LEAST).unwrap();
    assert_eq!((rows[0].batch, rows[0].depth, rows[0].tokens_per_second), (1, 0, None));
    let again = read_bytes(json(&merge([rows.clone()]))).unwrap();
    assert_eq!(again[0].extra["watts"], serde_json::json!([1, 2.5]));
    assert_eq!(again, rows);
    assert_eq!(read_bytes(format!("\u{feff}{}", LEAST.replace('\n', "\r\n"))).unwrap(), rows);
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let long = Row { model: "m".repeat(1025), ..row("portfire", "cpu", 1.0) };
    for (bytes, fault) in [
        (utf16("\u{feff}[]"), "UTF-16"),
        (utf16("[]"), "UTF-16"),
        (vec![b' '; (4 << 20) + 1], "4 MiB"),
        (Vec::new(), "bench --json"),
        (b"[{}]".into(), "missing field `engine`"),
        (LEAST.replace("decode", "train").into(), "`train`"),
        (json(&[row("portfire", "cpu", -1.0)]).into(), "row 1, `tokens_per_second` is negative"),
        (json(&[long]).into(), "`model` is longer"),
    ] {
        assert_refused(read_bytes(bytes), &["saved.json", fault]);
    }
}

#[test]
fn the_later_of_two_equal_measurements_wins() {
    let ours = |speed| row("portfire", "cuda:0", speed);
    let others = vec![
        row("llama.cpp", "cuda:0", 2.0),
        row("portfire", "vulkan:0", 3.0),
        Row { card: "Other".into(), ..ours(4.0) },
        Row { kernels: Some("plain".into()), ..ours(5.0) },
        Row { depth: 9, ..ours(6.0) },
        Row { simulated: true, ..ours(7.0) },
    ];
    let merged = merge([vec![ours(1.0)], others.clone(), vec![ours(8.0)]]);
    assert_eq!(merged, [vec![ours(8.0)], others].concat());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_spoilt_file_is_refused_or_shown(at: prop::sample::Index, byte: u8) {
        let mut bytes = json(&[row("portfire", "cpu", 2.5), row("llama.cpp", "cpu", 1.5)]).into_bytes();
        *at.get_mut(&mut bytes) = byte;
        match read_bytes(bytes) {
            Ok(rows) => prop_assert!(markdown(&rows).lines().count() == 4 && svg(&rows).ends_with("</svg>\n")),
            Err(error) => prop_assert!(error.to_string().contains("saved.json")),
        }
    }
}

use portfire_report::{Row, Test, json, markdown, svg};

use crate::row;

#[test]
fn the_table_is_aligned_and_puts_rivals_side_by_side() {
    let ours = Row {
        kernels: Some("fused".into()),
        spread: Some(0.012),
        bandwidth_share: Some(0.714),
        peak_memory_bytes: Some(9 << 29),
        logit_difference: Some(0.0312),
        agrees_with_cpu: Some(true),
        ..row("portfire", "cuda:0", 300.0)
    };
    let rows = [
        ours.clone(),
        Row { depth: 16384, batch: 32, agrees_with_cpu: Some(false), ..row("portfire", "cuda:0", 4321.4) },
        Row { kernels: Some("plain".into()), ..row("portfire", "vulkan:0", 9.5) },
        row("llama.cpp", "cuda:0", 200.0),
    ];
    let expected = "\
| model  | card | device   | engine    | kernels | test                    |        tok/s | bandwidth | peak memory | logits agree | vs llama.cpp |
| ------ | ---- | -------- | --------- | ------- | ----------------------- | -----------: | --------: | ----------: | ------------ | -----------: |
| m:q4_0 | Card | cuda:0   | portfire  | fused   | decode 128              | 300.0 ± 1.2% |       71% |     4.5 GiB | yes (0.031)  |        1.50× |
| m:q4_0 | Card | cuda:0   | llama.cpp |         | decode 128              |        200.0 |           |             |              |              |
| m:q4_0 | Card | vulkan:0 | portfire  | plain   | decode 128              |         9.50 |           |             |              |        0.05× |
| m:q4_0 | Card | cuda:0   | portfire  |         | decode 128 at 16384 ×32 |         4321 |           |             | NO           |              |
";
    assert_eq!(markdown(&rows), expected);
}

#[test]
fn wide_and_combining_characters_keep_the_columns_straight() {
    let named = |model: &str| Row { model: model.into(), ..row("portfire", "cpu", 50.0) };
    let table = markdown(&[named("通义千问"), named("cafe\u{301}")]);
    let cells: Vec<_> = table.lines().map(|line| line.split('|').nth(1).unwrap()).collect();
    assert_eq!(cells, [" model    ", " -------- ", " 通义千问 ", " cafe\u{301}     "]);
}

#[test]
fn columns_that_say_nothing_are_left_out() {
    let table = markdown(&[Row { kernels: Some("fused".into()), ..row("portfire", "cpu", 50.0) }]);
    assert_eq!(table.lines().next(), Some("| model  | card | device | test       | tok/s |"));
    assert_eq!(markdown(&[]), "");
}

#[test]
fn the_ratio_is_to_the_same_model_card_and_test_and_by_choice_device() {
    let (ours, theirs) = (row("portfire", "vulkan:0", 60.0), row("llama.cpp", "vulkan:0", 30.0));
    let table = markdown(&[ours.clone(), theirs.clone(), row("llama.cpp", "cuda:0", 120.0)]);
    assert!(table.contains("2.00×"), "{table}");
    for unlike in [
        Row { card: "Other".into(), ..theirs.clone() },
        Row { model: "other".into(), ..theirs.clone() },
        Row { test: Test::Prefill, ..theirs.clone() },
        Row { simulated: true, ..theirs.clone() },
        Row { tokens_per_second: Some(0.0), ..theirs },
    ] {
        assert!(!markdown(&[ours.clone(), unlike]).contains('×'));
    }
}

#[test]
fn a_simulated_speed_appears_nowhere() {
    let timed = Row { spread: Some(0.777), bandwidth_share: Some(0.777), ..row("portfire", "hip:0", 777.0) };
    let rows = [Row { simulated: true, ..timed }, row("llama.cpp", "hip:0", 10.0)];
    for text in [markdown(&rows), json(&rows), serde_json::to_string(&rows[0]).unwrap()] {
        assert!(text.contains("simulated") && !text.contains("77") && !text.contains("78"), "{text}");
    }
    assert!(json(&rows).contains(r#""tokens_per_second": null"#));
    assert_eq!(svg(&rows), svg(&rows[1..]));
}

#[test]
fn names_stay_text() {
    let rows = [Row { model: "a\\|b\n<i>&\u{1b}[2J _c_ q4_0".into(), ..row("portfire", "cpu", 1.0) }];
    assert!(markdown(&rows).contains(r"| a\\\|b \<i\>\&�\[2J \_c\_ q4_0 |"), "{}", markdown(&rows));
    assert!(svg(&rows).contains(r">a\|b &lt;i&gt;&amp;�[2J _c_ q4_0 · decode 128<"));
}

#[test]
fn each_panel_has_bars_to_its_own_scale() {
    let prefill = Row { test: Test::Prefill, ..row("portfire", "cpu", 5000.0) };
    let plot = svg(&[row("portfire", "cpu", 100.0), prefill, row("llama.cpp", "cpu", 25.0)]);
    let bars = plot.lines().filter(|line| line.starts_with("<rect x"));
    let lengths: Vec<_> = bars.map(|bar| bar.split('"').nth(5).unwrap()).collect();
    assert_eq!(lengths, ["380.0", "380.0", "95.0"]);
    assert!(plot.contains(">100.0 (4.00×)<"));
}

//! Results in files.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::text::printable;
use crate::{Error, Report, Result, Row};

const MAX_MEBIBYTES: u64 = 4;
const MAX_NAME_CHARACTERS: usize = 1024;

/// What `bench --json` prints, with a final newline.
pub fn json(rows: &[Row]) -> String {
    serde_json::to_string_pretty(rows).expect("a row's keys are strings") + "\n"
}

/// Reads what [`json`] wrote, or a [`Report`]'s results: up to 4 MiB, which is some 7,000 rows.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Row>> {
    let path = path.as_ref();
    let (limit, mut bytes) = (MAX_MEBIBYTES << 20, Vec::new());
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(Error::io(path))?;
    if bytes.len() as u64 > limit {
        let problem = format!("is larger than {MAX_MEBIBYTES} MiB, the limit for saved results");
        return Err(Error::file(path, problem));
    }
    let text = match bytes.as_slice() {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'[', 0, ..] | [0, b'[', ..] => {
            return Err(Error::file(path, "is UTF-16\n  save it as UTF-8"));
        }
        [0xef, 0xbb, 0xbf, text @ ..] | text => text,
    };
    let not_results = |cause: String| {
        let problem = format!("does not hold benchmark results: {}", printable(&cause));
        Error::file(
            path,
            problem + "\n  save the output of `portfire bench --json`, or run `portfire report`",
        )
    };
    let rows = if text.trim_ascii_start().starts_with(b"{") {
        serde_json::from_slice(text).map(|report: Report| report.results)
    } else {
        serde_json::from_slice(text)
    };
    let rows: Vec<Row> = rows.map_err(|cause| not_results(cause.to_string()))?;
    for (number, row) in (1..).zip(&rows) {
        if let Some(fault) = fault(row) {
            return Err(not_results(format!("in row {number}, {fault}")));
        }
    }
    Ok(rows)
}

fn fault(row: &Row) -> Option<String> {
    let names = [
        ("engine", row.engine.as_str()),
        ("device", &row.device),
        ("card", &row.card),
        ("model", &row.model),
        ("kernels", row.kernels.as_deref().unwrap_or_default()),
    ];
    if let Some((key, _)) = names.iter().find(|(_, name)| name.chars().count() > MAX_NAME_CHARACTERS) {
        return Some(format!("`{key}` is longer than {MAX_NAME_CHARACTERS} characters"));
    }
    let figures = [
        ("tokens_per_second", row.tokens_per_second),
        ("spread", row.spread),
        ("bandwidth_share", row.bandwidth_share),
        ("logit_difference", row.logit_difference),
    ];
    let (key, _) = figures.iter().find(|(_, figure)| figure.is_some_and(|figure| figure < 0.0))?;
    Some(format!("`{key}` is negative"))
}

/// Joins lists in their order. Where a measurement comes twice, the later takes the earlier's place.
pub fn merge(lists: impl IntoIterator<Item = Vec<Row>>) -> Vec<Row> {
    let (mut merged, mut places) = (Vec::new(), HashMap::new());
    for row in lists.into_iter().flatten() {
        let names = [&row.engine, &row.device, &row.card, &row.model].map(String::clone);
        let place = *places
            .entry((
                names,
                [row.kernels.clone(), row.kv_cache.clone()],
                [row.simulated, row.expert_hit_rate.is_some()],
                row.work(),
            ))
            .or_insert(merged.len());
        if place == merged.len() {
            merged.push(row);
            continue;
        }
        let Row { engine, device, card, model, .. } = &row;
        let measurement = format!("{} of {model} by {engine} on {card} ({device})", row.work_label());
        log::warn!("{} was measured twice: keeping the later", printable(&measurement));
        merged[place] = row;
    }
    merged
}

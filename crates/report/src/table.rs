//! Results as one Markdown table, aligned so that it also reads in a terminal.
//! The Markdown styles of tabled and comfy-table leave out the `--:` that keeps numbers to the right on a page.

use unicode_width::UnicodeWidthStr;

use crate::row::in_order;
use crate::{Row, text};

/// Columns that say nothing are left out. No rows give no text.
pub fn markdown(rows: &[Row]) -> String {
    let ordered = in_order(rows);
    let column = |title, align, cell: &dyn Fn(&Row) -> Option<String>| Column {
        title,
        align,
        cells: ordered.iter().map(|row| escape(&cell(row).unwrap_or_default())).collect(),
    };
    let mut columns = vec![
        column("model", Align::Left, &|row| Some(row.model.clone())),
        column("card", Align::Left, &|row| Some(row.card.clone())),
        column("device", Align::Left, &|row| Some(row.device.clone())),
        column("engine", Align::Left, &|row| Some(row.engine.clone())).unless_only("portfire"),
        column("kernels", Align::Left, &|row| row.kernels.clone()).unless_only("fused"),
        column("cache", Align::Left, &|row| row.kv_cache.clone()),
        column("test", Align::Left, &|row| Some(row.work_label())),
        column("tok/s", Align::Right, &speed),
        column("audio s/s", Align::Right, &|row| {
            row.speed().and(row.audio_seconds_per_second).map(text::speed)
        }),
        column("bandwidth", Align::Right, &bandwidth),
        column("peak memory", Align::Right, &|row| row.peak_memory_bytes.map(text::bytes)),
        column("expert hits", Align::Right, &|row| Some(format!("{:.1}%", 100.0 * row.expert_hit_rate?))),
        column("missed a token", Align::Right, &|row| row.missed_bytes_per_token.map(text::bytes)),
        column("logits agree", Align::Left, &agreement),
        column("vs llama.cpp", Align::Right, &|row| Some(format!("{:.2}×", row.ratio(rows)?))),
    ];
    columns.retain(|column| column.cells.iter().any(|cell| !cell.is_empty()));
    let columns: Vec<_> = columns.iter().map(Column::lines).collect();
    let line = |index: usize| {
        let cells: Vec<_> = columns.iter().map(|lines| lines[index].as_str()).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    (0..columns.first().map_or(0, Vec::len)).map(line).collect()
}

fn speed(row: &Row) -> Option<String> {
    if row.simulated {
        return Some("simulated".into());
    }
    let speed = text::speed(row.speed()?);
    Some(match row.spread.filter(|spread| spread.is_finite()) {
        Some(spread) => format!("{speed} ± {:.1}%", 100.0 * spread),
        None => speed,
    })
}

fn bandwidth(row: &Row) -> Option<String> {
    let share = row.bandwidth_share.filter(|share| !row.simulated && share.is_finite())?;
    Some(format!("{:.0}%", 100.0 * share))
}

fn agreement(row: &Row) -> Option<String> {
    let verdict = if row.agrees_with_cpu? { "yes" } else { "NO" };
    Some(row.logit_difference.map_or(verdict.into(), |difference| format!("{verdict} ({difference:.3})")))
}

enum Align {
    Left,
    Right,
}

struct Column {
    title: &'static str,
    align: Align,
    cells: Vec<String>,
}

impl Column {
    /// Empties a column that holds nothing but what a reader would assume.
    fn unless_only(mut self, usual: &str) -> Self {
        if self.cells.iter().all(|cell| cell.is_empty() || cell == usual) {
            self.cells.clear();
        }
        self
    }

    /// The title, the rule and the cells, all of one width.
    fn lines(&self) -> Vec<String> {
        let width = self.cells.iter().map(|cell| cell.width()).fold(self.title.len(), usize::max);
        let pad = |text: &str| {
            let space = " ".repeat(width - text.width());
            match self.align {
                Align::Left => format!("{text}{space}"),
                Align::Right => format!("{space}{text}"),
            }
        };
        let rule = match self.align {
            Align::Left => "-".repeat(width),
            Align::Right => "-".repeat(width - 1) + ":",
        };
        [pad(self.title), rule].into_iter().chain(self.cells.iter().map(|cell| pad(cell))).collect()
    }
}

/// An underscore inside a word, as in `q4_0`, means nothing to Markdown and stays bare.
fn escape(text: &str) -> String {
    let characters: Vec<_> = text::printable(text).chars().collect();
    let in_word = |index: usize| characters.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &c) in characters.iter().enumerate() {
        let emphasis = c == '_' && !(index > 0 && in_word(index - 1) && in_word(index + 1));
        if emphasis || r"\|`*~$[]<>&".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

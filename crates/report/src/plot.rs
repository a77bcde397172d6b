//! Results as horizontal bars, in SVG.
//! Drawn here because plotters needs a picture's size first, and this one grows to hold its labels.

use unicode_width::UnicodeWidthStr;

use crate::row::in_order;
use crate::{Row, text};

const MARGIN: f64 = 20.0;
const GAP: f64 = 10.0;
const LINE: f64 = 24.0;
const BAR_HEIGHT: f64 = 17.0;
const LONGEST_BAR: f64 = 380.0;
/// Enough for the wider of the common sans-serif faces, since the viewer picks the font.
const CHARACTER_WIDTH: f64 = 7.6;
const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";

/// A panel for each model and test, each to its own scale. Simulated devices are left out.
pub fn svg(rows: &[Row]) -> String {
    let mut bars: Vec<_> = in_order(rows).into_iter().filter_map(|row| Bar::new(row, rows)).collect();
    bars.sort_by_cached_key(|bar| {
        (rows.iter().position(|first| first.model == bar.row.model), bar.row.work())
    });
    let widest = |part: for<'a> fn(&'a Bar<'a>) -> &'a str| {
        bars.iter().map(|bar| width(part(bar)) + GAP).fold(0.0, f64::max)
    };
    let engines = MARGIN + widest(|bar| &bar.place) + GAP;
    let axis = engines + widest(|bar| &bar.engine);

    let mut canvas = Canvas { body: String::new(), right: 0.0, y: MARGIN + GAP };
    let caption = if bars.is_empty() {
        "No speeds to show"
    } else if bars.iter().any(|bar| bar.row.ratio(rows).is_some()) {
        "Tokens per second, with the ratio to llama.cpp on the same card"
    } else {
        "Tokens per second"
    };
    canvas.text(MARGIN, FAINT_INK, "normal", caption);
    for panel in bars.chunk_by(|a, b| a.row.model == b.row.model && a.row.work() == b.row.work()) {
        canvas.y += 1.5 * LINE;
        let first = panel[0].row;
        canvas.text(MARGIN, INK, "bold", &format!("{} · {}", first.model, first.work_label()));
        let fastest = panel.iter().map(|bar| bar.speed).fold(0.0, f64::max);
        for bar in panel {
            canvas.y += LINE;
            let length = (bar.speed / fastest * LONGEST_BAR).max(1.0);
            canvas.text(MARGIN, FAINT_INK, "normal", &bar.place);
            canvas.text(engines, INK, "normal", &bar.engine);
            canvas.bar(axis, length, colour(bar.row));
            canvas.text(axis + length + GAP / 2.0, INK, "normal", &bar.value);
        }
    }
    canvas.finish()
}

struct Bar<'a> {
    row: &'a Row,
    speed: f64,
    place: String,
    engine: String,
    value: String,
}

impl<'a> Bar<'a> {
    fn new(row: &'a Row, rows: &[Row]) -> Option<Self> {
        let speed = row.speed()?;
        let place =
            if row.card.is_empty() { row.device.clone() } else { format!("{} · {}", row.card, row.device) };
        let engine = match row.kernels.as_deref() {
            None | Some("fused") => row.engine.clone(),
            Some(kernels) => format!("{}, {kernels}", row.engine),
        };
        let engine =
            engine + &row.kv_cache.as_ref().map(|cache| format!(", {cache} cache")).unwrap_or_default();
        let ratio = row.ratio(rows).map(|ratio| format!(" ({ratio:.2}×)")).unwrap_or_default();
        let warning = if row.agrees_with_cpu == Some(false) { ", logits differ" } else { "" };
        Some(Self { row, speed, place, engine, value: format!("{}{ratio}{warning}", text::speed(speed)) })
    }
}

/// A hue for each backend, strong for Portfire and pale for llama.cpp.
fn colour(row: &Row) -> &'static str {
    let (strong, pale) = match row.backend() {
        "cuda" => ("#00875f", "#a3d6c3"),
        "hip" => ("#d55e00", "#f3c3a0"),
        "vulkan" => ("#0072b2", "#a6cde6"),
        _ => ("#7a5aa6", "#cfc2e2"),
    };
    if row.is_peer() { pale } else { strong }
}

fn width(text: &str) -> f64 {
    text.width() as f64 * CHARACTER_WIDTH
}

/// Grows to hold what is drawn on it. `y` is the middle of the current line.
struct Canvas {
    body: String,
    right: f64,
    y: f64,
}

impl Canvas {
    fn text(&mut self, x: f64, fill: &str, weight: &str, text: &str) {
        let stretch = if weight == "bold" { 1.15 } else { 1.0 };
        self.right = self.right.max(x + stretch * width(text));
        let text = text::printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let y = self.y + 4.5;
        self.body +=
            &format!(r#"<text x="{x:.1}" y="{y}" fill="{fill}" font-weight="{weight}">{text}</text>"#);
        self.body.push('\n');
    }

    fn bar(&mut self, x: f64, length: f64, fill: &str) {
        let y = self.y - BAR_HEIGHT / 2.0;
        self.body +=
            &format!(r#"<rect x="{x:.1}" y="{y}" width="{length:.1}" height="{BAR_HEIGHT}" fill="{fill}"/>"#);
        self.body.push('\n');
    }

    /// The plot brings its own background, because an image cannot know the colour of its page.
    fn finish(self) -> String {
        let (width, height, body) = ((self.right + MARGIN).ceil(), self.y + GAP + MARGIN, self.body);
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"
 role="img" font-family="Helvetica, Arial, 'DejaVu Sans', sans-serif" font-size="13">
<title>Tokens per second</title>
<rect width="100%" height="100%" rx="8" fill="white"/>
{body}</svg>
"#
        )
    }
}

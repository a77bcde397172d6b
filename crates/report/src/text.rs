//! Names and numbers as people read them.

/// One line that a terminal and an XML parser take as text: names come from other people's files.
pub(crate) fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let safe = |c: char| match c {
        c if c.is_whitespace() => ' ',
        c if c.is_control() || reorders(c) || matches!(c, '\u{fffe}' | '\u{ffff}') => '\u{fffd}',
        c => c,
    };
    text.chars().map(safe).collect()
}

/// At least three significant digits, down to 1.
pub(crate) fn speed(tokens_per_second: f64) -> String {
    let decimals = match tokens_per_second {
        1000.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{tokens_per_second:.decimals$}")
}

pub(crate) fn bytes(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ 1024.0.. => format!("{:.1} GiB", mebibytes / 1024.0),
        mebibytes => format!("{:.0} MiB", mebibytes.ceil()),
    }
}

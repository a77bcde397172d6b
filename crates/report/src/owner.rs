//! An owner's report: what some commands printed on their machine, less whatever would say who they are.

use std::process::Output;

use serde::{Deserialize, Serialize};

use crate::Row;

/// Folders that are the same on everybody's machine.
const COMMON: [&str; 6] = ["/dev/", "/etc/", "/lib", "/opt/rocm", "/sys/", "/usr/lib"];

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The format's version.
    pub portfire_report: u32,
    pub parts: Vec<Part>,
    /// What `bench --merge` takes.
    pub results: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub command: String,
    /// How it ended, unless it passed.
    pub failure: Option<String>,
    pub output: Vec<String>,
    pub log: Vec<String>,
}

impl Part {
    pub fn of(command: &str, ran: &Output) -> Self {
        let lines = |bytes| String::from_utf8_lossy(bytes).lines().map(without_paths).collect();
        let failure = (!ran.status.success()).then(|| ran.status.to_string());
        Self { command: command.into(), failure, output: lines(&ran.stdout), log: lines(&ran.stderr) }
    }
}

impl Report {
    pub const VERSION: u32 = 1;

    pub fn new(doctor: Part, selftest: Part, mut bench: Part) -> Self {
        let results = serde_json::from_str(&bench.output.concat()).inspect(|_| bench.output.clear());
        Self {
            portfire_report: Self::VERSION,
            parts: vec![doctor, selftest, bench],
            results: results.unwrap_or_default(),
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("its keys are strings") + "\n"
    }
}

/// A path may hold spaces. So all goes from the start of a line's first personal one to the end of its last word that
/// has a slash.
fn without_paths(line: &str) -> String {
    let is_personal = |&(at, _): &(usize, char)| {
        let rest = &line[at..];
        let begins_word =
            !line[..at].ends_with(|before: char| !before.is_whitespace() && !"(`'\"=,[".contains(before));
        let is_path = matches!(
            rest.as_bytes(),
            [b'/', b'!'..=u8::MAX, ..] | [b'~', b'/', ..] | [b'\\', b'\\', ..] | [_, b':', b'\\' | b'/', ..]
        );
        begins_word && is_path && !COMMON.iter().any(|folder| rest.starts_with(folder))
    };
    let Some((start, _)) = line.char_indices().find(is_personal) else { return line.into() };
    let last = line.rfind(['/', '\\']).unwrap_or(start);
    let end = line[last..].find([' ', '"', ')', '`']).map_or(line.len(), |length| last + length);
    format!("{}PATH{}", &line[..start], &line[end..])
}

#[cfg(test)]
mod tests {
    use super::without_paths;

    #[test]
    fn personal_paths_go_and_the_rest_stays() {
        for (line, want) in [
            ("the ROCm in /home/a b/rocm/lib is too old", "the ROCm in PATH is too old"),
            ("runtime: CUDA 13 (/data/ü/env/lib)", "runtime: CUDA 13 (PATH)"),
            (r"cannot load C:\Users\a b\hip.dll: denied", "cannot load PATH denied"),
            ("ROCM_PATH=~/rocm", "ROCM_PATH=PATH"),
        ] {
            assert_eq!(without_paths(line), want);
        }
        for line in ["there is no /dev/kfd", "attention, 9/3 heads", "see https://example.org/a", "a / b"] {
            assert_eq!(without_paths(line), line);
        }
    }
}

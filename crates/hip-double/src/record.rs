//! Notes each kernel that is launched, for `scripts/check-amd-code`.

use std::fs;

use crate::card::Card;
use crate::compile::{digest, once};
use crate::error::Result;
use crate::execute::Launch;
use crate::settings::settings;

/// Writes `TARGET-DIGEST.hip`: the source, under a comment that describes the launch in JSON.
pub fn record(launch: &Launch) -> Result {
    let Some(folder) = &settings()?.record else { return Ok(()) };
    let (kernel, shared) = (launch.kernel, launch.shared_bytes);
    let (name, target) = (&kernel.name, &Card::get(kernel.card)?.target);
    let threads: u32 = launch.block.iter().product();
    let head =
        format!(r#"// {{"name": "{name}", "target": "{target}", "threads": {threads}, "shared": {shared}}}"#);
    let path = folder.join(format!("{target}-{}.hip", digest((name, threads, shared, &kernel.source))));
    once(&path, |draft| Ok(fs::write(draft, format!("{head}\n{}", kernel.source))?))
}

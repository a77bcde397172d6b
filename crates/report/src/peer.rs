//! llama.cpp's figure for the same test, from its `llama-bench`.

use std::path::Path;
use std::process::Command;

use serde::Deserialize;

use crate::text::printable;
use crate::{Error, Result, Row, Test};

/// The part of `llama-bench -o json` that is used.
#[derive(Deserialize)]
struct Measured {
    build_commit: String,
    backends: String,
    devices: String,
    type_k: String,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
}

/// Times `template`'s test on its card, with flash attention on, `template.runs` times (five if that is 0).
pub fn run(llama_bench: &Path, gguf: &Path, template: &Row) -> Result<Row> {
    if template.batch > 1 {
        let problem = format!("cannot time {} sequences at once\n  compare at a batch of 1", template.batch);
        return Err(Error::file(llama_bench, problem));
    }
    if gguf.as_os_str().as_encoded_bytes().contains(&b',') {
        let problem = "has a comma in its path, which llama-bench reads as a list\n  rename or move it";
        return Err(Error::file(gguf, problem));
    }
    let (device, layers) = match template.backend() {
        "cpu" => ("none".into(), "0"),
        _ => {
            let listing = output(llama_bench, Command::new(llama_bench).arg("--list-devices"))?;
            (find_device(&listing, template).map_err(|problem| Error::file(llama_bench, problem))?, "999")
        }
    };
    let (prompt, generated) = match template.test {
        Test::Prefill => (template.tokens, 0),
        Test::Decode => (0, template.tokens),
        Test::Encode => return Err(Error::file(llama_bench, "cannot time a speech model")),
    };
    let runs = if template.runs == 0 { 5 } else { template.runs };
    let mut command = Command::new(llama_bench);
    command.arg("-m").arg(gguf).args(["-o", "json", "-fa", "1", "-ngl", layers, "-dev", &device]);
    let cache = template.kv_cache.as_deref().unwrap_or("f16");
    command.args(["-ctk", cache, "-ctv", cache]);
    for (flag, count) in [("-p", prompt), ("-n", generated), ("-d", template.depth), ("-r", runs)] {
        command.args([flag, &count.to_string()]);
    }
    let [measured]: [Measured; 1] =
        serde_json::from_str(&output(llama_bench, &mut command)?).map_err(|cause| {
            Error::file(llama_bench, format!("did not print one result: {cause}\n  use a recent llama-bench"))
        })?;
    let Measured { n_prompt, n_gen, n_depth, ref devices, .. } = measured;
    if (n_prompt, n_gen, n_depth, devices) != (prompt, generated, template.depth, &device)
        || measured.type_k != cache
    {
        let problem = format!("ran another test than {} on {}", template.work_label(), template.device);
        return Err(Error::file(llama_bench, problem));
    }
    Ok(measured.into_row(template))
}

impl Measured {
    fn into_row(self, template: &Row) -> Row {
        let Row { device, card, simulated, model, kv_cache, test, tokens, depth, batch, .. } =
            template.clone();
        let runs = self.samples_ts.len();
        Row {
            engine: crate::row::PEER.into(),
            version: self.build_commit,
            device,
            card,
            runtime: self.backends,
            simulated,
            model,
            kv_cache,
            test,
            tokens,
            depth,
            batch,
            tokens_per_second: (!simulated).then_some(self.avg_ts),
            spread: (!simulated && runs > 1).then_some(self.stddev_ts / self.avg_ts),
            runs,
            ..Row::default()
        }
    }
}

/// llama.cpp's name for the row's GPU. It numbers Vulkan devices in its own way, so the card's name
/// decides, and the index only tells twins apart.
fn find_device(listing: &str, row: &Row) -> std::result::Result<String, String> {
    let backend = match row.backend() {
        "cuda" => "CUDA",
        "hip" => "ROCm",
        "vulkan" => "Vulkan",
        _ => return Err(format!("has no backend for the device {:?}", row.device)),
    };
    // Lines such as `  CUDA0: NVIDIA L4 (22478 MiB, 22290 MiB free)`.
    let devices: Vec<_> = listing
        .lines()
        .filter_map(|line| line.trim().rsplit_once(" (")?.0.split_once(": "))
        .filter(|(name, _)| name.starts_with(backend))
        .collect();
    if devices.is_empty() {
        return Err(format!("has no {backend} device\n  use a llama-bench that is built with {backend}"));
    }
    let same_index = format!("{backend}{}", row.device.split_once(':').map_or("0", |(_, index)| index));
    let twins = || devices.iter().filter(|(_, card)| card.trim() == row.card.trim());
    match twins().find(|(name, _)| *name == same_index).or(twins().next()) {
        Some((name, _)) => Ok(name.to_string()),
        None => {
            let seen: Vec<_> = devices.iter().map(|(name, card)| format!("{name} is {card}")).collect();
            Err(format!("has no {backend} device named {:?}: {}", row.card, seen.join(", ")))
        }
    }
}

fn output(program: &Path, command: &mut Command) -> Result<String> {
    log::debug!("running {command:?}");
    let output = command.output().map_err(Error::io(program))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let said: String = stderr.lines().map(|line| format!("\n  {}", printable(line))).collect();
    Err(Error::file(program, format!("failed ({}){said}", output.status)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "Available devices:
  CUDA0: Big (81000 MiB, 80000 MiB free)
  CUDA1: Big (81000 MiB, 80000 MiB free)
  ROCm0: Red (16304 MiB, 16000 MiB free)
  Vulkan0: Red (RADV GFX1201) (16304 MiB, 16000 MiB free)
  Vulkan1: Big (81000 MiB, 80000 MiB free)
";

    #[test]
    fn a_gpu_is_found_by_backend_then_name_then_index() {
        let find = |device: &str, card: &str| {
            find_device(LISTING, &Row { device: device.into(), card: card.into(), ..Row::default() })
        };
        assert_eq!(find("cuda:1", "Big").unwrap(), "CUDA1");
        assert_eq!(find("hip:0", "Red").unwrap(), "ROCm0");
        assert_eq!(find("vulkan:0", "Big").unwrap(), "Vulkan1");
        assert_eq!(find("vulkan:1", "Red (RADV GFX1201)").unwrap(), "Vulkan0");
        assert!(find("vulkan:0", "llvmpipe").unwrap_err().contains("Vulkan1 is Big"));
        assert!(find("metal", "Big").unwrap_err().contains("no backend"));
    }
}

//! Compilation of a kernel's source for the host, against the model of the device language.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::{digest, once};
use crate::card::Card;
use crate::error::{Code, Result};
use crate::settings::settings;

const MODEL: &str = concat!(
    include_str!("../../device/thread.h"),
    include_str!("../../device/wave.h"),
    include_str!("../../device/matrix.h"),
    include_str!("../../device/maths.h"),
    include_str!("../../device/half.h"),
);

const FLAGS: &[&str] = &[
    "-std=c++17",
    "-O1",
    "-march=x86-64-v3",
    "-w",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-math-errno",
    // As on a card: products fuse with sums, integers wrap, and conversions to integers saturate.
    "-ffp-contract=fast",
    "-fwrapv",
    "-fno-strict-float-cast-overflow",
    // CubeCL casts bits through references.
    "-fno-strict-aliasing",
    // A float that was never set reads as NaN.
    "-ftrivial-auto-var-init=pattern",
    // A large frame must not step over its fiber's guard page.
    "-fstack-clash-protection",
    "-Wl,--no-undefined",
    "-lm",
];

/// Gives a shared library that exports the kernel called `name`.
pub fn compile(source: &str, name: &str, card: &Card) -> Result<PathBuf> {
    let settings = settings()?;
    let (macros, kernel) = (target_macros(source, card), bind_dynamic_shared(source));
    let unit = format!("{macros}{MODEL}{kernel}\nEXPORT_KERNEL({name})\n");
    let library = settings.cache.join(format!("{}.so", digest((&settings.clang, FLAGS, &unit))));
    once(&library, |draft| {
        let input = library.with_extension("cpp");
        once(&input, |draft| Ok(fs::write(draft, &unit)?))?;
        let clang = &settings.clang;
        let output =
            Command::new(clang).arg(&input).args(FLAGS).arg("-o").arg(draft).output().map_err(|error| {
                Code::OperatingSystem.because(format!("cannot run {}: {error}", clang.display()))
            })?;
        if !output.status.success() {
            return Err(Code::InvalidImage.because(format!(
                "kernel {name} compiles for {} but not for the host; if it uses a device function that \
                 the model lacks, add that to crates/hip-double/device\n{}",
                card.target,
                String::from_utf8_lossy(&output.stderr)
            )));
        }
        Ok(())
    })?;
    Ok(library)
}

/// Only macros that the source mentions are defined, so that most kernels are compiled once for all cards.
fn target_macros(source: &str, card: &Card) -> String {
    let names =
        [format!("__{}__", card.target), format!("__GFX{}__", card.major), "__HIP_DEVICE_COMPILE__".into()];
    let mentioned =
        names.iter().filter(|&name| source.contains(name)).map(|name| format!("#define {name} 1\n"));
    format!("#define __AMDGCN_WAVEFRONT_SIZE {}\n{}", card.wave_size(), mentioned.collect::<String>())
}

/// Turns each `extern __shared__ TYPE name[];` into a name for the running block's shared memory.
fn bind_dynamic_shared(source: &str) -> String {
    let mut parts = source.split("extern __shared__");
    let mut bound = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let declaration =
            part.split_once("[];").and_then(|(head, rest)| Some((head.rsplit_once(' ')?, rest)));
        bound += &match declaration {
            Some(((element, name), rest)) => format!(
                "typedef {element} {name}_element;\n\
                 #define {name} (({name}_element *)model::block->shared)\n{rest}"
            ),
            None => format!("\n#error dynamic shared memory must be declared as TYPE name[];\n{part}"),
        };
    }
    bound
}

//! The kernels' shapes on one card: within `PORTFIRE_LIMITS`, and as `portfire tune` saved them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use portfire_devices::Card;
use portfire_formats::Draft;
use portfire_nn::{Gpu, HotKernel, KERNELS_VERSION, KernelShape, Limits, Placement};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 16;

/// Shapes go by their names, so that no file can ask for one that has not been tested.
#[derive(Serialize, Deserialize)]
struct Saved {
    driver: String,
    kernels: String,
    shapes: BTreeMap<String, String>,
}

/// Why a card has its default shapes.
#[derive(Debug, thiserror::Error)]
pub enum Untuned {
    #[error("this card has not been tuned")]
    Never,
    #[error("the saved tuning is damaged")]
    Damaged,
    #[error("the saved tuning is for another driver or other kernels")]
    Stale,
}

pub fn limits() -> Result<Option<Limits>> {
    let name = std::env::var_os("PORTFIRE_LIMITS").unwrap_or_default();
    match name.to_ascii_lowercase().to_str() {
        Some("") => Ok(None),
        Some("geforce") => Ok(Some(Limits::GeForce)),
        Some("radeon") => Ok(Some(Limits::Radeon)),
        _ => Err(Error::Input(format!("PORTFIRE_LIMITS must be geforce or radeon, not {name:?}"))),
    }
}

pub(super) fn fitted(card: &Card, placement: &Placement) -> Result<Placement> {
    let limits = limits()?;
    Ok(placement.map_gpu(|mut gpu| {
        gpu.cores = card.multiprocessors().unwrap_or(gpu.cores);
        let gpu = limits.into_iter().fold(gpu, Gpu::held_to);
        let shapes = saved(card, &gpu).inspect_err(|cause| {
            if !matches!(cause, Untuned::Never) {
                log::warn!("{cause}, so {card} takes its default shapes\n  `portfire tune` replaces it");
            }
        });
        shapes.into_iter().flatten().fold(gpu, Gpu::with_shape)
    }))
}

fn path(card: &Card) -> Option<PathBuf> {
    let limits = limits().ok()?.map(|limits| format!(" as {limits:?}")).unwrap_or_default();
    let name = format!("{} {} {}{limits}", card.backend, card.name, card.target).to_lowercase();
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    Some(dirs::cache_dir()?.join("portfire").join("tuning").join(name + ".json"))
}

pub fn saved(card: &Card, gpu: &Gpu) -> std::result::Result<Vec<KernelShape>, Untuned> {
    let file = path(card).and_then(|path| File::open(path).ok()).ok_or(Untuned::Never)?;
    let saved: Saved = serde_json::from_reader(file.take(MAX_FILE_BYTES)).map_err(|_| Untuned::Damaged)?;
    if saved.driver != card.runtime || saved.kernels != KERNELS_VERSION {
        return Err(Untuned::Stale);
    }
    let named = |(kernel, name): (&String, &String)| {
        let kernel = HotKernel::ALL.into_iter().find(|known| known.to_string() == *kernel)?;
        gpu.candidates(kernel).into_iter().find(|shape| shape.to_string() == *name)
    };
    saved.shapes.iter().map(named).collect::<Option<_>>().ok_or(Untuned::Damaged)
}

pub(crate) fn save(card: &Card, shapes: &[KernelShape]) -> Result<PathBuf> {
    let path =
        path(card).ok_or_else(|| Error::Input("there is no cache folder to save the tuning in".into()))?;
    let shapes = shapes.iter().map(|shape| (shape.kernel().to_string(), shape.to_string())).collect();
    let saved = Saved { driver: card.runtime.clone(), kernels: KERNELS_VERSION.into(), shapes };
    let write = || -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = Draft::beside(&path)?;
        writeln!(draft.file(), "{}", serde_json::to_string_pretty(&saved)?)?;
        draft.replace()
    };
    write()
        .map_err(|cause| Error::Input(format!("cannot save the tuning as {}: {cause}", path.display())))?;
    Ok(path)
}

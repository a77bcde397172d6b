//! Models from the Hugging Face hub, kept in the cache that Hugging Face's own tools use.

mod client;
mod download;
#[cfg(test)]
mod mock;
mod store;
#[cfg(test)]
mod tests;

use std::path::{self, PathBuf};
use std::time::Duration;

use hf_hub::Cache;
use hf_hub::api::RepoInfo;

use crate::gguf::split;
use crate::layout::{self, CONFIG, INDEX, Layout, WEIGHTS};
use crate::locate::Location;
use crate::safetensors::Index;
use crate::{Error, Result, pooling};
use client::{Client, Timeouts};
use store::Store;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// Fetched beside safetensors weights, where the repository has them.
const COMPANIONS: [&str; 10] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    pooling::MODULES,
    pooling::ENCODER_SETTINGS,
    pooling::MODEL_SETTINGS,
];

pub(crate) struct Hub {
    cache: Cache,
    /// None when the user has asked to stay offline.
    client: Option<Client>,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// Reads the variables as `huggingface_hub` does.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text =
            |name| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let folder = |name| text(name).map(expand_home);
        let home = folder("HF_HOME")
            .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("huggingface")))
            .unwrap_or_else(|| expand_home("~/.cache/huggingface".into()));
        let cache = folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let cache = Cache::new(path::absolute(&cache).map_err(Error::io(&cache))?);
        let offline = text("HF_HUB_OFFLINE")
            .is_some_and(|value| matches!(&*value.to_ascii_lowercase(), "1" | "on" | "yes" | "true"));
        if offline {
            return Ok(Self { cache, client: None });
        }
        let token = text("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let seconds = |name, default: u32| match text(name).map_or(Ok(default), |value| value.parse()) {
            Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds.into())),
            _ => Err(Error::model(name, "must be a whole number of seconds, 1 or more")),
        };
        // A cached model waits on the listing, and a mirror may fetch a whole file before it sends a byte.
        let timeouts = Timeouts {
            listing: seconds("HF_HUB_ETAG_TIMEOUT", 20)?,
            read: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120)?,
        };
        Ok(Self { cache, client: Some(Client::new(&endpoint, token, timeouts)?) })
    }

    /// Brings the cache up to date, or makes do with what it holds when the hub gives no listing.
    pub fn fetch(&self, name: &str, wanted: Option<&str>) -> Result<Location> {
        let store = Store::new(&self.cache, name);
        let Some(client) = &self.client else {
            let problem = "is not in the cache, and HF_HUB_OFFLINE is set\n  unset it to download the model";
            return cached(&store, name, wanted)?.ok_or_else(|| Error::model(name, problem));
        };
        match client.listing(name) {
            Ok(listing) => update(client, &store, name, wanted, listing),
            Err(error) => {
                let Ok(Some(location)) = cached(&store, name, wanted) else { return Err(error) };
                log::warn!("using the cached copy: {}", error.to_string().lines().next().unwrap_or_default());
                Ok(location)
            }
        }
    }
}

fn update(
    client: &Client,
    store: &Store,
    name: &str,
    wanted: Option<&str>,
    listing: RepoInfo,
) -> Result<Location> {
    let files: Vec<_> = listing.siblings.into_iter().map(|file| file.rfilename).collect();
    let layout = layout::choose(name, &files, wanted)?;
    let listed = |file: &str| files.iter().any(|listed| listed == file);
    let get = |file: &str| download::ensure(client, store, name, &listing.sha, file);
    match &layout {
        Layout::Gguf(first) => split::parts(first).iter().try_for_each(|part| get(part))?,
        Layout::Safetensors => {
            COMPANIONS.into_iter().filter(|file| listed(file)).try_for_each(get)?;
            files.iter().filter(|file| is_pooling_config(file)).try_for_each(|file| get(file))?;
            if listed(WEIGHTS) {
                get(WEIGHTS)?;
            } else {
                get(INDEX)?;
                Index::read(&store.snapshot(&listing.sha).join(INDEX))?
                    .shards()
                    .into_iter()
                    .try_for_each(get)?;
            }
        }
    }
    // Last, so that an interrupted update leaves the previous version usable offline.
    store.set_current(&listing.sha)?;
    Ok(Location::new(&store.snapshot(&listing.sha), layout))
}

/// sentence-transformers names a module's folder after its place and its class, as in `1_Pooling`.
fn is_pooling_config(file: &str) -> bool {
    file.strip_suffix("_Pooling/config.json").is_some_and(|place| place.parse::<u8>().is_ok())
}

/// The model from the first snapshot that has it. Several cached GGUF files and no choice is an error.
fn cached(store: &Store, name: &str, wanted: Option<&str>) -> Result<Option<Location>> {
    for snapshot in store.snapshots() {
        let files = layout::files_in(&snapshot)?;
        match layout::choose(name, &files, wanted) {
            Ok(layout) => return Ok(Some(Location::new(&snapshot, layout))),
            Err(error) if wanted.is_none() && files.iter().any(|file| layout::is_gguf(file)) => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    Ok(None)
}

fn expand_home(path: String) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

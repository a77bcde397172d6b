//! The hub's settings, from the variables that `huggingface_hub` reads.

use std::fs;
use std::path::{self, PathBuf};
use std::time::Duration;

use crate::client::{Client, Timeouts};
use crate::{Error, Hub, Result, proxy};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| {
            variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let folder = |name| text(name).map(expand_home);
        let home = folder("HF_HOME")
            .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("huggingface")))
            .unwrap_or_else(|| expand_home("~/.cache/huggingface".into()));
        let cache = folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let cache = path::absolute(&cache).map_err(Error::io(&cache))?;
        let offline = text("HF_HUB_OFFLINE")
            .is_some_and(|value| matches!(&*value.to_ascii_lowercase(), "1" | "on" | "yes" | "true"));
        if offline {
            return Ok(Self { cache, client: None });
        }
        let saved_token = || Some(fs::read_to_string(home.join("token")).ok()?.trim().to_owned());
        let token = text("HF_TOKEN").or_else(saved_token).filter(|token| !token.is_empty());
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let seconds = |name, default: u32| match text(name).map_or(Ok(default), |value| value.parse()) {
            Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds.into())),
            _ => Err(Error::Variable { name, problem: "must be a whole number of seconds, 1 or more" }),
        };
        // A cached model waits on the listing, and a mirror may fetch a whole file before it sends a byte.
        let timeouts = Timeouts {
            listing: seconds("HF_HUB_ETAG_TIMEOUT", 20)?,
            read: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120)?,
        };
        let client = Client::new(&endpoint, token, proxy::from_variables(text)?, timeouts)?;
        Ok(Self { cache, client: Some(client) })
    }
}

fn expand_home(path: String) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

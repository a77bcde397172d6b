//! Which layers attend to a sliding window.

use super::Config;
use crate::Result;

impl Config {
    /// How many positions a token sees in `layer`, its own included. `None` is all before it.
    pub fn window(&self, layer: usize) -> Result<Option<usize>> {
        let in_use = self.get("use_sliding_window")?.unwrap_or(true);
        let size = if in_use { self.get("sliding_window")? } else { None };
        let slides = match self.get::<Vec<String>>("layer_types")? {
            Some(kinds) => self.is_sliding(&kinds, layer)?,
            None => size.is_some() && layer >= self.get("max_window_layers")?.unwrap_or(0),
        };
        match size {
            _ if !slides => Ok(None),
            Some(0) => Err(self.error("`sliding_window` is 0; write null for no window")),
            Some(size) => Ok(Some(size)),
            None => Err(self.error(format!(
                "`layer_types` gives layer {layer} a window, but no `sliding_window` is in use"
            ))),
        }
    }

    fn is_sliding(&self, kinds: &[String], layer: usize) -> Result<bool> {
        match kinds.get(layer).map(String::as_str) {
            Some("full_attention") => Ok(false),
            Some("sliding_attention") => Ok(true),
            Some(kind) => Err(self.error(format!(
                "`layer_types` has `{kind}`, which is not supported; \
                 the supported types are full_attention and sliding_attention"
            ))),
            None => Err(self.error(format!("`layer_types` has no entry for layer {layer}"))),
        }
    }
}

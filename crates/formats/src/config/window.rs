//! Which layers attend to a sliding window.

use std::num::NonZeroUsize;

use super::Config;
use crate::Result;
use crate::family::GEMMA3;

/// Every sixth of Gemma's layers is global.
const GEMMA_PATTERN: usize = 6;

impl Config {
    /// How many positions a token sees in `layer`, its own included. `None` is all before it.
    pub fn window(&self, layer: usize) -> Result<Option<usize>> {
        match self.window_size()? {
            _ if !self.slides(layer)? => Ok(None),
            Some(0) => Err(self.error("`sliding_window` is 0; write null for no window")),
            Some(size) => Ok(Some(size)),
            None => Err(self.error(format!("layer {layer} has a window, but no `sliding_window` is in use"))),
        }
    }

    fn window_size(&self) -> Result<Option<usize>> {
        if self.get("use_sliding_window")?.unwrap_or(true) { self.get("sliding_window") } else { Ok(None) }
    }

    pub(super) fn slides(&self, layer: usize) -> Result<bool> {
        if let Some(kinds) = self.get::<Vec<String>>("layer_types")? {
            self.is_listed_as_sliding(&kinds, layer)
        } else if self.model_type == GEMMA3 {
            let pattern = self.get("sliding_window_pattern")?.map_or(GEMMA_PATTERN, NonZeroUsize::get);
            Ok(layer % pattern != pattern - 1)
        } else {
            Ok(self.window_size()?.is_some() && layer >= self.get("max_window_layers")?.unwrap_or(0))
        }
    }

    fn is_listed_as_sliding(&self, kinds: &[String], layer: usize) -> Result<bool> {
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

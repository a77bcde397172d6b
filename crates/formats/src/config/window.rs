//! Which layers attend to a sliding window.

use std::num::NonZeroUsize;

use super::Config;
use crate::Result;

impl Config {
    /// How many positions a token sees in `layer`, its own included. `None` is all before it.
    pub fn window(&self, layer: usize) -> Result<Option<usize>> {
        match self.window_size()? {
            None if !self.values.contains_key("layer_types") => Ok(None),
            _ if !self.is_windowed(layer)? => Ok(None),
            Some(0) => Err(self.error("`sliding_window` is 0; write null for no window")),
            Some(size) => Ok(Some(size)),
            None => Err(self.error(format!("layer {layer} has a window, but no `sliding_window` is in use"))),
        }
    }

    /// The [`window`](Self::window) of each layer.
    pub fn windows(&self) -> Result<Vec<Option<usize>>> {
        (0..self.required::<u16>("num_hidden_layers")?).map(|layer| self.window(layer.into())).collect()
    }

    fn window_size(&self) -> Result<Option<usize>> {
        if self.get("use_sliding_window")?.unwrap_or(true) { self.get("sliding_window") } else { Ok(None) }
    }

    pub(super) fn is_windowed(&self, layer: usize) -> Result<bool> {
        let Some(kinds) = self.get::<Vec<String>>("layer_types")? else {
            return (self.format.is_windowed)(self, layer);
        };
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

    /// A `sliding_window` alone means every layer in one family, every second in another, and none in a third.
    pub(crate) fn is_stated_as_windowed(&self, layer: usize) -> Result<bool> {
        if let Some(period) = self.get::<NonZeroUsize>("sliding_window_pattern")? {
            Ok(layer % period != period.get() - 1)
        } else if let Some(first) = self.get::<usize>("max_window_layers")? {
            Ok(layer >= first)
        } else {
            Err(self.error(format!(
                "no `layer_types`, `sliding_window_pattern` or `max_window_layers` says which layers have the \
                 `sliding_window` and which have `full_attention`\n  \
                 give the `{}` family an `is_windowed`, or set each layer's `AttentionShape::window` yourself",
                self.model_type
            )))
        }
    }
}

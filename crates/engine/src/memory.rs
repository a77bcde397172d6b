//! The memory plan: whether a model fits, and with how long a context, decided before anything is loaded.

use indicatif::HumanBytes;
use portfire_sched::PAGE;

use crate::{Error, Result};

/// A longer context is had by asking: its cache can take more memory than the weights.
const LONGEST_DEFAULT: usize = 32_768;
/// A default context is not shrunk below this.
const SHORTEST_DEFAULT: usize = 512;

/// In bytes, where not said otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub weights: u64,
    /// Of the weights, tables of which a step reads only a few rows.
    pub looked_up: u64,
    /// A step's activations and logits, with the allocator's slack.
    pub workspace: u64,
    /// One page of the cache, over all layers.
    pub page: u64,
    /// The most pages that the device can address.
    pub max_pages: usize,
    pub sequences: usize,
}

impl Needs {
    /// Pages for sequences. The cache has one more, for rows that only fill a batch.
    pub fn pages(&self, context: usize) -> usize {
        context.div_ceil(PAGE) * self.sequences
    }

    fn cache(&self, context: usize) -> u64 {
        (self.pages(context) as u64 + 1).saturating_mul(self.page)
    }

    /// The context to run with: the one `asked` for, or else the model's `trained` one, shrunk to fit.
    pub fn context(
        &self,
        asked: Option<usize>,
        trained: usize,
        available: u64,
        device: &str,
    ) -> Result<usize> {
        let left = available.saturating_sub(self.weights + self.workspace);
        let pages = (left / self.page.max(1)).min(self.max_pages as u64).saturating_sub(1);
        let fits = (pages as usize / self.sequences).saturating_mul(PAGE);
        let wanted = asked.unwrap_or(trained.min(LONGEST_DEFAULT));
        if wanted <= fits {
            return Ok(wanted);
        }
        if asked.is_none() && fits >= SHORTEST_DEFAULT {
            log::warn!(
                "the context is {fits} tokens, not {wanted}, to fit in {} on {device}",
                HumanBytes(available)
            );
            return Ok(fits);
        }
        let context = asked.unwrap_or(wanted.min(SHORTEST_DEFAULT));
        let [weights, cache, workspace, available] =
            [self.weights, self.cache(context), self.workspace, available].map(HumanBytes);
        let shorter = if fits > 0 { format!("--context {fits}, ") } else { String::new() };
        Err(Error::Memory(format!(
            "the model does not fit on {device}, which has {available} to give: the weights take {weights}, the cache for \
             {context} tokens {cache}, and a step {workspace}\n  try {shorter}--quant q4_0, a smaller file or another --device"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const NEEDS: Needs = Needs {
        weights: 900 * MIB,
        looked_up: 0,
        workspace: 100 * MIB,
        page: MIB,
        max_pages: 5000,
        sequences: 1,
    };

    #[test]
    fn the_default_context_is_the_models_own_or_what_fits() {
        assert_eq!(NEEDS.context(None, 4096, 9000 * MIB, "hip:0").unwrap(), 4096);
        assert_eq!(NEEDS.context(None, 131_072, 9000 * MIB, "hip:0").unwrap(), 32_768);
        assert_eq!(NEEDS.context(None, 4096, 1065 * MIB, "hip:0").unwrap(), 2048);
        assert_eq!(Needs { sequences: 2, ..NEEDS }.context(None, 4096, 1065 * MIB, "hip:0").unwrap(), 1024);
        assert_eq!(Needs { max_pages: 33, ..NEEDS }.context(None, 4096, 9000 * MIB, "hip:0").unwrap(), 1024);
    }

    #[test]
    fn a_context_that_was_asked_for_is_never_shrunk() {
        let error = NEEDS.context(Some(4096), 4096, 1065 * MIB, "hip:0").unwrap_err().to_string();
        for part in ["hip:0", "1.04 GiB", "900.00 MiB", "4096 tokens 129.00 MiB", "--context 2048"] {
            assert!(error.contains(part), "{error}");
        }
    }
}

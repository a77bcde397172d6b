//! The memory plan: whether a model fits, and with how long a context, decided before anything is loaded.

use indicatif::HumanBytes;
use portfire_sched::PAGE;

use crate::{Error, Result};

/// A default context is not shrunk below this.
const SHORTEST_DEFAULT: usize = 512;

/// In bytes.
pub struct Needs<C> {
    pub weights: u64,
    /// A step's activations and logits, with the allocator's slack.
    pub workspace: u64,
    /// The cache for a context, and whether the device can address it.
    pub cache: C,
}

impl<C: Fn(usize) -> (u64, bool)> Needs<C> {
    /// The context to run with: the one `wanted`, or less if that does not fit and is not firm.
    pub fn context(&self, wanted: usize, is_firm: bool, available: u64, device: &str) -> Result<usize> {
        let fits = |context: usize| {
            let (cache, is_addressable) = (self.cache)(context);
            is_addressable && cache.saturating_add(self.weights + self.workspace) <= available
        };
        if fits(wanted) {
            return Ok(wanted);
        }
        let shorter: Vec<usize> = (PAGE..wanted).step_by(PAGE).collect();
        let longest = PAGE * shorter.partition_point(|&context| fits(context));
        if !is_firm && longest >= SHORTEST_DEFAULT {
            log::warn!(
                "the context is {longest} tokens, not {wanted}, to fit in {} on {device}",
                HumanBytes(available)
            );
            return Ok(longest);
        }
        let context = if is_firm { wanted } else { wanted.min(SHORTEST_DEFAULT) };
        let [weights, cache, workspace, available] =
            [self.weights, (self.cache)(context).0, self.workspace, available].map(HumanBytes);
        let shorter = if longest > 0 { format!("--context {longest}, ") } else { String::new() };
        Err(Error::Memory(format!(
            "the model does not fit on {device}, which has {available} to give: the weights take {weights}, \
             the cache for {context} tokens {cache}, and a step {workspace}\n  \
             try {shorter}--quant q4_0, a smaller file or another --device"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A page takes a mebibyte, and there is one to spare.
    fn context(wanted: usize, is_firm: bool, mebibytes: u64, most_pages: u64) -> Result<usize> {
        let pages = |context: usize| context.div_ceil(PAGE) as u64 + 1;
        let cache = |context| (pages(context) * MIB, pages(context) <= most_pages);
        Needs { weights: 900 * MIB, workspace: 100 * MIB, cache }.context(
            wanted,
            is_firm,
            mebibytes * MIB,
            "hip:0",
        )
    }

    #[test]
    fn the_default_context_is_the_models_own_or_what_fits() {
        assert_eq!(context(4096, false, 9000, 5000).unwrap(), 4096);
        assert_eq!(context(4096, false, 1065, 5000).unwrap(), 2048);
        assert_eq!(context(4096, false, 9000, 33).unwrap(), 1024);
        assert!(context(4096, false, 1010, 5000).unwrap_err().to_string().contains("--context 288"));
    }

    #[test]
    fn a_context_that_was_asked_for_is_never_shrunk() {
        let error = context(4096, true, 1065, 5000).unwrap_err().to_string();
        for part in ["hip:0", "1.04 GiB", "900.00 MiB", "4096 tokens 129.00 MiB", "--context 2048"] {
            assert!(error.contains(part), "{error}");
        }
    }
}

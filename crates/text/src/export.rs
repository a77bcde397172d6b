//! A folder's tokenizer, chat template and generation settings, as the keys of a GGUF file.

use portfire_formats::Checkpoint;
use portfire_formats::gguf::Fields;

use crate::template::Source;
use crate::tokenizer::state_in_gguf;
use crate::{Defaults, Result, Tokenizer};

/// Empty for a GGUF file, which has its own.
pub fn gguf_fields(checkpoint: &Checkpoint) -> Result<Fields> {
    let mut fields = Fields::default();
    let Some(folder) = checkpoint.folder() else { return Ok(fields) };
    let tokenizer = Tokenizer::load(checkpoint)?;
    let defaults = Defaults::load(checkpoint, tokenizer.as_ref())?;

    // The tokenizer's own stop token comes first, since templates spell it as `eos_token`.
    let mut stops = tokenizer.as_ref().map_or(Vec::new(), |tokenizer| tokenizer.stop_tokens().to_vec());
    let others: Vec<u32> =
        defaults.stop_tokens.iter().copied().filter(|token| !stops.contains(token)).collect();
    stops.extend(others);
    for (role, &token) in ["eos", "eot", "eom"].into_iter().zip(&stops) {
        fields.set(&format!("tokenizer.ggml.{role}_token_id"), token);
    }
    if let Some(lost @ [_, ..]) = stops.get(3..) {
        log::warn!("GGUF holds three stop tokens, so the file does not list {lost:?}");
    }
    match &tokenizer {
        Some(tokenizer) => {
            state_in_gguf(tokenizer, folder, checkpoint.config().get("vocab_size")?, &mut fields)?
        }
        None => fields.set("tokenizer.ggml.model", "none"),
    }
    if let Some(template) = Source::find(checkpoint, None)? {
        template.state_in_gguf(&mut fields);
    }
    defaults.state_sampling(&mut fields);
    Ok(fields)
}

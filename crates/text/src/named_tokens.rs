//! The tokens that a model names by their role: `bos_token`, `eos_token` and the like.

use std::collections::BTreeMap;
use std::path::Path;

use portfire_formats::gguf::Metadata;

use crate::files::read_object;
use crate::{Error, Result};

/// From a role, as `transformers` spells it, to the token's text.
pub type NamedTokens = BTreeMap<String, String>;

pub fn from_folder(folder: &Path) -> Result<NamedTokens> {
    let mut settings = read_object(&folder.join("tokenizer_config.json"))?;
    // As in `transformers`, the older file overrides only a config from before `added_tokens_decoder`.
    let is_recent = settings.contains_key("added_tokens_decoder");
    for (role, token) in read_object(&folder.join("special_tokens_map.json"))? {
        if !(is_recent && settings.contains_key(&role)) {
            settings.insert(role, token);
        }
    }
    let roles = settings.iter().filter(|(role, _)| role.ends_with("_token"));
    Ok(roles
        .filter_map(|(role, token)| {
            Some((role.clone(), token.get("content").unwrap_or(token).as_str()?.into()))
        })
        .collect())
}

pub fn from_gguf(metadata: &Metadata) -> Result<NamedTokens> {
    let tokens = metadata.strings("tokenizer.ggml.tokens").unwrap_or_default();
    let mut named = NamedTokens::new();
    for (role, gguf_role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some(id) = gguf_id(metadata, gguf_role)? {
            named.extend(tokens.get(id as usize).map(|token| (format!("{role}_token"), token.to_string())));
        }
    }
    Ok(named)
}

/// The id under `tokenizer.ggml.{role}_token_id`.
pub fn gguf_id(metadata: &Metadata, role: &str) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    let sentencepiece_default = match (metadata.string("tokenizer.ggml.model"), role) {
        (Some("llama"), "bos") => Some(1),
        (Some("llama"), "eos") => Some(2),
        _ => None,
    };
    let Some(id) = metadata.integer(&key).or(sentencepiece_default) else { return Ok(None) };
    // Converters have written "none" as -1, signed or not.
    let Some(id) = u32::try_from(id).ok().filter(|&id| id != u32::MAX) else { return Ok(None) };
    match metadata.strings("tokenizer.ggml.tokens") {
        Some(tokens) if id as usize >= tokens.len() => {
            let problem = format!("is {id}, outside the vocabulary of {} tokens", tokens.len());
            Err(Error::Metadata { key, problem })
        }
        _ => Ok(Some(id)),
    }
}

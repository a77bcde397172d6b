//! `tokenizer.json`, as the keys of a GGUF file.

use std::collections::HashMap;
use std::path::Path;

use portfire_formats::gguf::Fields;
use serde::Deserialize;
use tokenizers::{AddedToken, ModelWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::json::{self, failed};
use super::words::WordSplitter;
use super::{Tokenizer, bytes, gguf};
use crate::{Error, Result, named_tokens};

/// Tells the ways of cutting words apart, and then shows that the keys give the same tokens.
const PROBE: &str = "It's 1234567 km, I'M told; they'LL pay $3.14 (x86_64)!\n\n  camelCase HTTPServer a/b.\n/c \
                     \tZoë's café: 你好, नमस्ते, мир 🎉   the end \r\nof  42 lines\n";

// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// The library keeps a model's merges private, but writes them out.
#[derive(Deserialize)]
struct Merges {
    merges: Vec<(String, String)>,
}

/// `embedding_rows` is the number of tokens to list, since llama.cpp wants one for each row.
pub fn state_in_gguf(
    own: &Tokenizer,
    folder: &Path,
    embedding_rows: Option<usize>,
    fields: &mut Fields,
) -> Result<()> {
    let source = json::read(folder)?.ok_or(Error::NotForGguf("tokenizer.json is gone"))?;
    let ModelWrapper::BPE(model) = source.get_model() else {
        return Err(Error::NotForGguf("it is not byte-pair encoding"));
    };
    let merges = serde_json::to_value(model).and_then(serde_json::from_value::<Merges>);
    let merges = merges.map_err(|error| failed(error.into()))?.merges;
    let count = embedding_rows.unwrap_or_else(|| source.get_vocab_size(true));
    let (tokens, types) = tokens(&source, count, model.byte_fallback);

    let merges_alike = if model.byte_fallback {
        fields.set("tokenizer.ggml.model", "llama");
        fields.set("tokenizer.ggml.scores", scores(&tokens, &merges));
        let first = own.encode_verbatim("a")?.first().and_then(|&id| source.id_to_token(id));
        fields.set(
            "tokenizer.ggml.add_space_prefix",
            first.is_some_and(|token| token.starts_with(gguf::SPACE)),
        );
        // The keys put a space after every special token, and their scores only approximate the merges.
        false
    } else {
        let scheme = WordSplitter::name_for(PROBE, &words(&source)?, model.ignore_merges);
        let scheme = scheme.ok_or(Error::NotForGguf("its way of cutting words has no name"))?;
        fields.set("tokenizer.ggml.model", "gpt2");
        fields.set("tokenizer.ggml.pre", scheme);
        let merges: Vec<_> = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        fields.set("tokenizer.ggml.merges", merges);
        WordSplitter::named(scheme)?.like_tiktoken == model.ignore_merges
    };
    fields.set("tokenizer.ggml.tokens", tokens);
    fields.set("tokenizer.ggml.token_type", types);

    let named = named_tokens::from_folder(folder)?;
    let id = |role: &str| source.token_to_id(named.get(role)?).filter(|&id| (id as usize) < count);
    let bos = own.markers.prefix.first().copied().or(id("bos_token"));
    for (role, id) in [("bos", bos), ("unknown", id("unk_token")), ("padding", id("pad_token"))] {
        id.into_iter().for_each(|id| fields.set(&format!("tokenizer.ggml.{role}_token_id"), id));
    }
    fields.set("tokenizer.ggml.add_bos_token", !own.markers.prefix.is_empty());
    fields.set("tokenizer.ggml.add_eos_token", !own.markers.suffix.is_empty());

    let written = gguf::load(&fields.metadata()?)?;
    if written.map(|written| written.encode(PROBE)).transpose()? != Some(own.encode(PROBE)?) {
        return Err(Error::NotForGguf("it would give other tokens"));
    }
    // llama.cpp reads only the keys above, which cannot state any of this.
    let has_options = |token: &AddedToken| token.lstrip || token.rstrip || token.single_word;
    if !merges_alike
        || source.get_normalizer().is_some()
        || source.get_added_tokens_decoder().values().any(has_options)
    {
        fields.set(gguf::JSON_KEY, source.to_string(false).map_err(failed)?);
    }
    Ok(())
}

fn tokens(source: &tokenizers::Tokenizer, count: usize, has_bytes: bool) -> (Vec<String>, Vec<i32>) {
    let added = source.get_added_tokens_decoder();
    let token = |id: u32| match (added.get(&id), source.id_to_token(id)) {
        (Some(added), _) if added.special => (added.content.clone(), CONTROL),
        // llama.cpp matches these against the text as it was typed.
        (Some(added), _) if has_bytes => (added.content.replace(gguf::SPACE, " "), USER_DEFINED),
        (Some(added), _) => (added.content.clone(), USER_DEFINED),
        (None, Some(token)) if has_bytes && bytes::from_hex_token(&token).is_some() => (token, BYTE),
        (None, Some(token)) => (token, NORMAL),
        (None, None) => (format!("[PAD{id}]"), UNUSED),
    };
    (0..count as u32).map(token).unzip()
}

/// SentencePiece makes the token with the highest score first, as BPE does that of the earliest merge.
fn scores(tokens: &[String], merges: &[(String, String)]) -> Vec<f32> {
    let made = merges.iter().enumerate().rev().map(|(rank, (left, right))| (format!("{left}{right}"), rank));
    let ranks: HashMap<String, usize> = made.collect();
    tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32)).collect()
}

fn words(source: &tokenizers::Tokenizer) -> Result<Vec<&'static str>> {
    let mut text = PreTokenizedString::from(PROBE);
    source.get_pre_tokenizer().map(|cutter| cutter.pre_tokenize(&mut text)).transpose().map_err(failed)?;
    let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
    Ok(words.into_iter().filter_map(|(_, (start, end), _)| PROBE.get(start..end)).collect())
}

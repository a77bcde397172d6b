use std::sync::LazyLock;

use portfire_text::{TextStream, Tokenizer};
use proptest::prelude::*;
use serde_json::json;

use crate::fixtures::{Model, assert_error, seeded};

/// SentencePiece from GGUF and from `tokenizer.json`, then byte-level BPE. Each has at least 560 tokens.
static TOKENIZERS: LazyLock<[Tokenizer; 3]> = LazyLock::new(|| {
    let byte_level = Model::byte_level(json!({"tokenizer.ggml.add_bos_token": true}));
    [Model::sentencepiece(json!({})), Model::llama_folder(), byte_level].map(|model| model.tokenizer())
});

/// What each token shows and what `finish` adds, and whether the stream stopped.
fn run(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32], stop: &[&str]) -> (Vec<String>, bool) {
    let stop: Vec<String> = stop.iter().map(|&stop| stop.into()).collect();
    let mut stream = TextStream::new(tokenizer.clone(), prompt, &stop);
    let mut shown: Vec<String> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
    shown.push(stream.finish().unwrap());
    (shown, stream.stopped())
}

/// SentencePiece's byte tokens for `text`.
fn bytewise(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| 4 + u32::from(byte)).collect()
}

#[test]
fn a_split_character_is_held_until_it_is_whole() {
    for tokenizer in &TOKENIZERS[..2] {
        let tokens = bytewise("é🎉");
        assert_eq!(run(tokenizer, &[1], &tokens, &[]).0, ["", "é", "", "", "", "🎉", ""]);
        assert_eq!(run(tokenizer, &[1], &tokens[..4], &[]).0, ["", "é", "", "", "\u{fffd}"]);
        assert_eq!(run(tokenizer, &tokens[..5], &tokens[5..], &[]).0, ["🎉", ""]);
    }
}

#[test]
fn no_part_of_a_stop_string_is_shown() {
    let run = |text, stop| run(&TOKENIZERS[0], &[1], &bytewise(text), stop);
    let (shown, stopped) = run("aENxEND!", &["END"]);
    assert_eq!(shown, ["a", "", "", "ENx", "", "", "", "", ""]);
    assert!(stopped);
    let (shown, stopped) = run("aEN", &["END", ""]);
    assert_eq!(shown, ["a", "", "", "EN"]);
    assert!(!stopped);
}

#[test]
fn a_special_token_is_hidden_but_can_be_a_stop_string() {
    let tokens = [bytewise("a<"), vec![2], bytewise("b")].concat();
    for tokenizer in &TOKENIZERS[..2] {
        assert_eq!(run(tokenizer, &[1], &tokens, &[]).0.concat(), "a<b");
        let (shown, stopped) = run(tokenizer, &[1], &tokens, &["</s>"]);
        assert_eq!((shown.concat().as_str(), stopped), ("a<", true));
    }
}

#[test]
fn a_completion_keeps_its_leading_space_and_a_new_text_has_none() {
    for tokenizer in &TOKENIZERS[..2] {
        let (prompt, world) = (tokenizer.encode("Hello").unwrap(), &tokenizer.encode("world").unwrap()[1..]);
        assert_eq!(run(tokenizer, &prompt, world, &[]).0.concat(), " world");
        assert_eq!(run(tokenizer, &[1], world, &[]).0.concat(), "world");
        assert_eq!(run(tokenizer, &tokenizer.encode("Hello</s>").unwrap(), world, &[]).0.concat(), "world");
    }
}

#[test]
fn a_token_outside_the_vocabulary_is_an_error() {
    assert_error(TextStream::new(TOKENIZERS[0].clone(), &[], &[]).push(9999), &["9999", "560"]);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_tokens_stream_as_they_decode(which in 0..3usize, tokens in prop::collection::vec(0..560u32, 0..30)) {
        let tokenizer = &TOKENIZERS[which];
        prop_assert_eq!(run(tokenizer, &[], &tokens, &[]).0.concat(), tokenizer.decode(&tokens).unwrap());
    }

    #[test]
    fn prompt_and_stream_make_the_text(which in 0..3usize, text in "x[ leoé🎉你\n]{0,20}", cut: prop::sample::Index) {
        let tokenizer = &TOKENIZERS[which];
        let tokens = tokenizer.encode(&text).unwrap();
        let (prompt, reply) = tokens.split_at(cut.index(tokens.len() + 1));
        let before = tokenizer.decode(prompt).unwrap();
        let after = run(tokenizer, prompt, reply, &[]).0.concat();
        prop_assert_eq!([before.trim_end_matches('\u{fffd}'), &after].concat(), text);
    }

    #[test]
    fn text_ends_before_the_first_stop_string_to_be_completed(
        which in 0..3usize,
        text in "x[ leé🎉]{0,24}",
        stop in prop::collection::vec("[ leé🎉]{1,3}", 1..4),
    ) {
        let stop: Vec<&str> = stop.iter().map(String::as_str).collect();
        let first = stop.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        let tokenizer = &TOKENIZERS[which];
        let (shown, stopped) = run(tokenizer, &[], &tokenizer.encode(&text).unwrap(), &stop);
        prop_assert_eq!(shown.concat(), &text[..first.map_or(text.len(), |(_, start)| start)]);
        prop_assert_eq!(stopped, first.is_some());
        // Nothing is held back without need.
        let held = shown.last().unwrap();
        prop_assert!(stop.iter().any(|stop| stop.starts_with(held)));
    }
}

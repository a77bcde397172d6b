//! A `tokenizer.json` that is written into a GGUF file gives the same tokens in llama.cpp.

use std::fs;

use portfire_formats::Role;
use portfire_formats::export::Export;
use portfire_text::{Conversation, Result, gguf_fields};
use serde_json::{Value, json};

use crate::fixtures::{Model, assert_error, test_data};
use crate::tokenizer::llama_tokenize;

const TEXT: &str = "She'S got 12345 apples, café au lait\n\n  and   你好 🎉.\r\n";

/// `folder`, as a Llama with nothing but embeddings.
fn exported(folder: &Model, vocabulary: usize) -> Result<Model> {
    const TABLE: &str = "model.embed_tokens.weight";
    let size = vocabulary * 8;
    let header =
        json!({TABLE: {"dtype": "F32", "shape": [vocabulary, 2], "data_offsets": [0, size]}}).to_string();
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; size]].concat();
    fs::write(folder.path.join("model.safetensors"), weights).unwrap();
    let config = json!({"model_type": "llama", "vocab_size": vocabulary, "hidden_size": 2, "intermediate_size": 2,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8, "rms_norm_eps": 1e-6});
    fs::write(folder.path.join("config.json"), config.to_string()).unwrap();

    let (checkpoint, path) = (&folder.open(), folder.path.join("model.gguf"));
    let roles = &[(TABLE.into(), Role::Values)].into();
    let export = Export { checkpoint, roles, mix: "f16".parse().unwrap(), text: gguf_fields(checkpoint)? };
    export.write(&path, |_, _| ())?;
    Ok(Model::real(path.to_str().unwrap()))
}

fn gpt2_with(key: &str, value: Value) -> Model {
    let mut tokenizer: Value =
        serde_json::from_slice(&fs::read(test_data().join("gpt2/tokenizer.json")).unwrap()).unwrap();
    tokenizer[key] = value;
    Model::folder().with("tokenizer.json", tokenizer)
}

fn cutting_by(pattern: &str) -> Model {
    let split =
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    gpt2_with("pre_tokenizer", json!({"type": "Sequence", "pretokenizers": [split, bytes]}))
}

#[test]
fn sentencepiece_with_rows_to_spare() {
    let folder = Model::llama_folder();
    assert_eq!(
        llama_tokenize(&exported(&folder, 570).unwrap(), TEXT),
        folder.tokenizer().encode(TEXT).unwrap()
    );
}

#[test]
fn the_way_of_cutting_words_is_recognised() {
    for digits in [r"\p{N}", r"\p{N}{1,3}"] {
        let folder = cutting_by(&format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ));
        assert_eq!(
            llama_tokenize(&exported(&folder, 50257).unwrap(), TEXT),
            folder.tokenizer().encode(TEXT).unwrap()
        );
    }
}

#[test]
fn a_file_tokenises_as_its_source_does() {
    let text = "Cafe\u{301} ﬁn Ａ \u{212b} \u{1100}\u{1161}<s>one</s> two  <|endoftext|>  three";
    let swallowing = json!([{"id": 50256, "content": "<|endoftext|>", "special": true,
        "lstrip": true, "rstrip": true, "normalized": false, "single_word": false}]);
    for (folder, rows) in [
        (gpt2_with("normalizer", json!({"type": "NFC"})), 50257),
        (gpt2_with("normalizer", json!({"type": "Sequence", "normalizers": [{"type": "NFKC"}]})), 50257),
        (gpt2_with("added_tokens", swallowing), 50257),
        (Model::llama_folder(), 560),
    ] {
        let source = tokenizers::Tokenizer::from_file(folder.path.join("tokenizer.json")).unwrap();
        let file = exported(&folder, rows).unwrap();
        assert_eq!(
            file.tokenizer().encode_verbatim(text).unwrap(),
            source.encode(text, false).unwrap().get_ids()
        );
        assert_eq!(llama_tokenize(&file, TEXT), folder.tokenizer().encode(TEXT).unwrap());
    }
}

#[test]
fn the_template_for_tools_is_kept() {
    let named = json!({"chat_template": {"default": "plain", "tool_use": "tools"}, "bos_token": "<s>"});
    let folder = Model::llama_folder().with("tokenizer_config.json", named);
    let conversation = Conversation { tools: vec!["{}".into()], ..Conversation::default() };
    assert_eq!(exported(&folder, 560).unwrap().template(None).render_all(&conversation).unwrap(), "tools");
}

#[test]
fn what_gguf_cannot_say_is_refused() {
    assert_error(exported(&cutting_by("[aeiou]"), 50257).map(drop), &["cutting words"]);
    assert_error(
        exported(&gpt2_with("normalizer", json!({"type": "Lowercase"})), 50257).map(drop),
        &["other tokens"],
    );
}

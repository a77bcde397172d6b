//! A model is refused before its weights are downloaded.

use std::error::Error;

use portfire_formats::{Checkpoint, Config, Location};
use portfire_hub::Name;

use crate::mock::NAME;
use crate::{FORMATS, World, weights};

type NamedFile<'a> = (&'a str, &'a [u8]);

const F32: u32 = 0;
const NVFP4: u32 = 40;
/// Of 256 values each: 1 MiB.
const ROWS: u64 = 1024;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn string(key: &str, value: &str) -> Vec<u8> {
    [text(key), 8u32.to_le_bytes().into(), text(value)].concat()
}

fn integer(key: &str, value: u32) -> Vec<u8> {
    [text(key), [4, value].map(u32::to_le_bytes).concat()].concat()
}

fn settings(architecture: &str) -> Vec<Vec<u8>> {
    let keys = "block_count context_length embedding_length feed_forward_length attention.head_count \
                attention.layer_norm_rms_epsilon";
    let numbers = keys.split(' ').map(|key| integer(&format!("{architecture}.{key}"), 2));
    numbers.chain([string("general.architecture", architecture)]).collect()
}

fn file(keys: &[Vec<u8>], tensor: &str, kind: u32) -> Vec<u8> {
    let counts = [1, keys.len() as u64].map(u64::to_le_bytes).concat();
    let shape = [&2u32.to_le_bytes()[..], &[256, ROWS].map(u64::to_le_bytes).concat()].concat();
    let entry = [text(tensor), shape, kind.to_le_bytes().into(), vec![0; 8]].concat();
    let mut bytes = [b"GGUF\x03\0\0\0".into(), counts, keys.concat(), entry].concat();
    bytes.resize(bytes.len().next_multiple_of(32) + 1024 * ROWS as usize, 0);
    bytes
}

/// With a key of `padding` bytes, in place of a vocabulary.
pub fn gguf(architecture: &str, kind: u32, padding: usize) -> Vec<u8> {
    let keys = [vec![string("padding", &" ".repeat(padding))], settings(architecture)].concat();
    file(&keys, "token_embd.weight", kind)
}

/// `kind` is that of the second part's tensor.
pub fn split_gguf(kind: u32) -> [Vec<u8>; 2] {
    let place = |part| vec![integer("split.no", part), integer("split.count", 2)];
    [
        file(&[place(0), settings("llama")].concat(), "output.weight", F32),
        file(&place(1), "token_embd.weight", kind),
    ]
}

fn fetch_a_llama(world: &World) -> Result<Location, Box<dyn Error>> {
    let vet = |config: &Config| match config.model_type() {
        "llama" => Ok(()),
        other => Err(format!("{other} is no llama").into()),
    };
    world.hub(&[])?.fetch(&Name::parse(NAME).unwrap(), FORMATS, vet, &|_| ())
}

#[test]
fn safetensors_are_refused_on_their_config_alone() {
    let cases: [(&[u8], _); _] = [
        (br#"{"model_type": "mamba"}"#, "mamba is no llama"),
        (br#"{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}"#, "hqq"),
    ];
    for (config, words) in cases {
        let world = World::with(&[
            ("config.json", config),
            ("tokenizer.json", b"{}"),
            ("model.safetensors", &weights("w")),
        ]);
        let message = fetch_a_llama(&world).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(world.mock.state().sent.keys().collect::<Vec<_>>(), ["config.json"]);
    }
}

#[test]
fn gguf_is_refused_on_its_headers_alone() {
    let [first, second] = split_gguf(NVFP4);
    let cases: [(&[NamedFile], _); _] = [
        (&[("m.gguf", &gguf("qwen3", F32, 200_000))], "qwen3 is no llama"),
        (&[("m.gguf", &gguf("mamba", F32, 0))], "owner/model:m.gguf: the architecture `mamba`"),
        (&[("m.gguf", &gguf("llama", NVFP4, 0))], "NVFP4"),
        (&[("m-00001-of-00002.gguf", &first), ("m-00002-of-00002.gguf", &second)], "NVFP4"),
    ];
    for (files, words) in cases {
        let world = World::with(files);
        let message = fetch_a_llama(&world).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert!(world.mock.state().sent.values().sum::<usize>() <= 256 << 10, "{message}");
        assert!(!world.repository().exists());
    }
}

#[test]
fn a_header_is_read_however_the_server_sends_it_and_only_once() {
    for (redirects, ignores_ranges, breaks_after) in
        [(true, false, None), (false, true, None), (false, false, Some(100_000))]
    {
        let world = World::with(&[("m.gguf", &gguf("llama", F32, 300_000))]);
        let mut state = world.mock.state();
        (state.redirects, state.ignores_ranges, state.breaks_after) =
            (redirects, ignores_ranges, breaks_after);
        drop(state);
        assert_eq!(Checkpoint::at(fetch_a_llama(&world).unwrap(), FORMATS).unwrap().names().count(), 1);
        world.mock.state().sent.clear();
        world.mock.state().files.insert("README.md".into(), b"A new commit".into());
        fetch_a_llama(&world).unwrap();
        assert!(world.mock.state().sent.is_empty());
    }
}

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::Hub;
use super::mock::{Mock, NAME, TOKEN, hash};
use crate::locate::{Location, locate};
use crate::{Checkpoint, Pooling, PoolingMode, Result};

const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");
const CONFIG: &[u8] = br#"{"model_type": "llama"}"#;

/// A hub, and a user with an empty cache.
struct World {
    mock: Mock,
    home: TempDir,
}

impl World {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let files: BTreeMap<_, _> = files.iter().map(|&(name, bytes)| (name.into(), bytes.into())).collect();
        Self { mock: Mock::start(files), home: TempDir::new().unwrap() }
    }

    fn new() -> Self {
        Self::with(&[
            ("config.json", CONFIG),
            ("model.safetensors", &weights("w")),
            ("tokenizer.json", b"{}"),
            ("chat_template.jinja", b"{{ messages }}"),
            ("pytorch_model.bin", b"unwanted"),
        ])
    }

    fn locate(&self, model: &str, variables: &[(&str, &str)]) -> Result<Location> {
        let endpoint = self.mock.endpoint() + "/";
        let usual = [("HF_ENDPOINT", &*endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        let variable = |name: &str| variables.iter().chain(&usual).find(|pair| pair.0 == name);
        locate(model, || Hub::from_variables(|name| Some(variable(name)?.1.into())))
    }

    fn open(&self, variables: &[(&str, &str)]) -> Checkpoint {
        let checkpoint = Checkpoint::at(self.locate(NAME, variables).unwrap()).unwrap();
        assert_eq!(checkpoint.tensor("w").unwrap().to_f32(), values());
        checkpoint
    }

    #[track_caller]
    fn refuses(&self, model: &str, variables: &[(&str, &str)], words: &[&str]) {
        let message = self.locate(model, variables).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    /// Where each GET of `file` began.
    fn downloads(&self, file: &str) -> Vec<usize> {
        let state = self.mock.state();
        let gets =
            state.requests.iter().filter(|request| request.method == "GET" && request.path.ends_with(file));
        gets.map(|request| request.from.unwrap_or(0)).collect()
    }
}

fn values() -> Vec<f32> {
    (0..1000).map(|i| i as f32).collect()
}

fn weights(name: &str) -> Vec<u8> {
    let values = values();
    let view = TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(&values)).unwrap();
    safetensors::serialize([(name, view)], None).unwrap()
}

#[test]
fn downloads_what_the_model_needs_into_the_shared_layout() {
    let world = World::new();
    let checkpoint = world.open(&[]);
    let commit = world.mock.state().commit();
    let snapshot = world.repository().join("snapshots").join(&commit);
    assert_eq!(checkpoint.folder(), Some(&*snapshot));
    assert_eq!(
        crate::layout::files_in(&snapshot).unwrap(),
        ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]
    );
    let link = fs::read_link(snapshot.join("config.json")).unwrap();
    assert_eq!(link, PathBuf::from("../../blobs").join(hash(CONFIG)));
    let cache = hf_hub::Cache::new(world.home.path().join("hub"));
    assert_eq!(cache.model(NAME.into()).get("config.json"), Some(snapshot.join("config.json")));
}

#[test]
fn an_encoder_comes_with_its_pooling() {
    let modules = br#"[
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
    ]"#;
    let world = World::with(&[
        ("config.json", CONFIG),
        ("model.safetensors", &weights("w")),
        ("modules.json", modules),
        ("sentence_bert_config.json", br#"{"max_seq_length": 9}"#),
        ("1_Pooling/config.json", br#"{"pooling_mode": "cls"}"#),
    ]);
    for variables in [&[][..], &[OFFLINE]] {
        let pooling = Pooling::load(&world.open(variables)).unwrap();
        assert_eq!((pooling.mode, pooling.max_seq_length), (PoolingMode::Cls, 9));
    }
}

#[test]
fn a_new_commit_fetches_only_what_changed() {
    let world = World::new();
    world.open(&[]);
    world.open(&[]);
    world.mock.state().files.insert("config.json".into(), br#"{"model_type": "mistral"}"#.into());
    assert_eq!(world.open(&[]).config().model_type(), "mistral");
    assert_eq!(world.open(&[OFFLINE]).config().model_type(), "mistral");
    assert_eq!(world.downloads("model.safetensors"), [0]);
}

#[test]
fn an_interrupted_update_leaves_the_old_version_usable() {
    let world = World::new();
    world.open(&[]);
    world.mock.state().files.insert("model.safetensors".into(), weights("other"));
    world.mock.state().breaks_at = Some(100);
    world.refuses(NAME, &[], &["truncated"]);
    world.open(&[OFFLINE]);
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let world = World::new();
    world.open(&[]);
    fs::remove_file(world.repository().join("blobs").join(hash(weights("w")))).unwrap();
    world.open(&[]);
    assert_eq!(world.downloads("model.safetensors"), [0, 0]);
}

#[test]
fn two_programs_share_one_download() {
    let world = World::new();
    std::thread::scope(|scope| {
        scope.spawn(|| world.open(&[]));
        scope.spawn(|| world.open(&[]));
    });
    assert_eq!(world.downloads("model.safetensors"), [0]);
}

#[test]
fn shards_come_from_the_index() {
    let index = br#"{"weight_map": {"w": "a.safetensors", "v": "b #2.safetensors"}}"#;
    let world = World::with(&[
        ("config.json", CONFIG),
        ("model.safetensors.index.json", index),
        ("a.safetensors", &weights("w")),
        ("b #2.safetensors", &weights("v")),
        ("consolidated.safetensors", b"unwanted"),
    ]);
    assert_eq!(world.open(&[]).names().collect::<Vec<_>>(), ["v", "w"]);
    assert!(world.downloads("consolidated.safetensors").is_empty());
    world.mock.state().files.remove("a.safetensors");
    world.refuses(NAME, &[], &["a.safetensors is missing"]);
}

#[test]
fn a_gguf_file_is_picked_by_type_or_name() {
    let world = World::with(&[
        ("m-Q4_K_M.gguf", b"small"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", b"first"),
        ("Q8_0/m-Q8_0-00002-of-00002.gguf", b"second"),
    ]);
    world.refuses(NAME, &[], &["several", "m-Q4_K_M.gguf"]);
    world.refuses("owner/model:Q5_0", &[], &["no GGUF file for `Q5_0`", "m-Q4_K_M.gguf"]);
    for variables in [&[][..], &[OFFLINE]] {
        for (wanted, bytes) in [("q4_k_m", "small"), ("m-Q4_K_M.gguf", "small"), ("Q8_0", "first")] {
            let Location::Gguf(path) = world.locate(&format!("{NAME}:{wanted}"), variables).unwrap() else {
                panic!("{wanted} is not GGUF");
            };
            assert_eq!(fs::read_to_string(path).unwrap(), bytes);
        }
    }
    assert_eq!(world.downloads("00002-of-00002.gguf"), [0]);
    world.refuses(NAME, &[OFFLINE], &["several"]);
}

#[test]
fn a_broken_connection_is_resumed() {
    let world = World::new();
    world.mock.state().breaks_after = Some(1000);
    world.open(&[]);
    assert_eq!(world.downloads("model.safetensors"), [0, 1000, 2000, 3000, 4000]);
}

#[test]
fn the_next_run_resumes_or_starts_again_as_the_server_allows() {
    for ignores_ranges in [false, true] {
        let world = World::new();
        world.mock.state().ignores_ranges = ignores_ranges;
        world.mock.state().breaks_at = Some(1500);
        world.refuses(NAME, &[], &["model.safetensors", "truncated at byte 1500"]);
        world.refuses(NAME, &[OFFLINE], &["not in the cache"]);
        world.mock.state().breaks_at = None;
        world.mock.state().requests.clear();
        world.open(&[]);
        assert_eq!(world.downloads("model.safetensors"), [1500]);
    }
}

#[test]
fn a_damaged_download_is_refused_and_then_fetched_afresh() {
    // The example in FIPS 180-2.
    assert_eq!(hash("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    for redirects in [false, true] {
        let world = World::new();
        world.mock.state().redirects = redirects;
        let blobs = world.repository().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(hash(weights("w")) + ".incomplete"), [0; 1500]).unwrap();
        world.refuses(NAME, &[], &["model.safetensors is damaged", "SHA-256"]);
        world.open(&[]);
        assert_eq!(world.downloads("/model.safetensors").last(), Some(&0));
    }
}

#[test]
fn redirects_are_followed_and_storage_never_sees_the_token() {
    let world = World::new();
    world.mock.state().redirects = true;
    world.mock.state().gated = true;
    world.mock.state().breaks_after = Some(3000);
    world.open(&[("HF_TOKEN", TOKEN)]);
    assert!(world.repository().join("blobs").join(hash(weights("w"))).exists());
    let state = world.mock.state();
    let storage = state.requests.iter().filter(|request| request.path == "/storage/model.safetensors");
    let seen: Vec<_> = storage.map(|request| (request.from, request.token.clone())).collect();
    assert_eq!(seen, [(None, None), (Some(3000), None)]);
}

#[test]
fn a_gated_model_is_called_gated() {
    let world = World::new();
    world.mock.state().gated = true;
    world.refuses(NAME, &[], &["owner/model is gated", "set HF_TOKEN"]);
    world.refuses(NAME, &[("HF_TOKEN", "hf_stranger")], &["is gated", "ask for access"]);
    world.refuses(NAME, &[("HF_TOKEN", "hf_expired")], &["refused the token"]);
    fs::write(world.home.path().join("token"), format!("{TOKEN}\n")).unwrap();
    world.open(&[]);
}

#[test]
fn a_misspelt_name_is_called_not_found() {
    let world = World::new();
    world.refuses("owner/modle", &[], &["owner/modle was not found", "spelling"]);
    world.refuses("owner/modle", &[("HF_TOKEN", TOKEN)], &["owner/modle was not found", "spelling"]);
}

#[test]
fn an_outage_is_named_unless_the_cache_serves() {
    let outages = [
        ((0, ""), "no connection"),
        ((503, ""), "answered 503"),
        ((403, ""), "refused access"),
        ((200, "<html>Sign in to the guest network</html>"), "did not answer with a list of files"),
    ];
    for (outage, words) in outages {
        let world = World::new();
        world.mock.state().outage = Some(outage);
        world.refuses(NAME, &[], &[NAME, words]);
        world.mock.state().outage = None;
        world.open(&[]);
        world.mock.state().outage = Some(outage);
        world.open(&[]);
    }
}

#[test]
fn offline_mode_makes_no_request() {
    let world = World::new();
    world.refuses(NAME, &[OFFLINE], &["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(world.mock.state().requests.is_empty());
    world.open(&[("HF_HUB_OFFLINE", "0")]);
    world.mock.state().requests.clear();
    world.open(&[("HF_HUB_OFFLINE", "True")]);
    assert!(world.mock.state().requests.is_empty());
}

#[test]
fn the_cache_is_where_the_variables_say() {
    let world = World::new();
    let other = TempDir::new().unwrap();
    let folder = other.path().to_str().unwrap();
    let checkpoint = world.open(&[("HF_HUB_CACHE", folder)]);
    assert!(checkpoint.folder().unwrap().starts_with(other.path().join("models--owner--model")));
    let checkpoint = world.open(&[("HF_HOME", ""), ("XDG_CACHE_HOME", folder)]);
    assert!(checkpoint.folder().unwrap().starts_with(other.path().join("huggingface/hub")));
}

#[test]
fn a_malformed_variable_is_named_and_a_token_is_not_shown() {
    let world = World::new();
    world.refuses(NAME, &[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")], &["HF_HUB_DOWNLOAD_TIMEOUT", "seconds"]);
    let message = world.locate(NAME, &[("HF_TOKEN", "“hf_secret”")]).unwrap_err().to_string();
    assert!(message.contains("HF_TOKEN") && !message.contains("secret"), "{message}");
}

#[test]
fn a_listed_name_cannot_leave_the_cache() {
    let world = World::with(&[("../m.gguf", b"stray")]);
    world.refuses(NAME, &[], &["../m.gguf", "outside"]);
}

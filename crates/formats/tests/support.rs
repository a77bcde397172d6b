//! Shared with the tests of `models`.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use portfire_formats::export::Export;
use portfire_formats::gguf::Fields;
use portfire_formats::{Checkpoint, Config, Result, Role, Rotary};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

pub fn data(name: &str) -> PathBuf {
    let folder = std::env::var_os("PORTFIRE_TEST_DATA");
    Path::new(&folder.expect("set PORTFIRE_TEST_DATA to the folder that scripts/test-data prints")).join(name)
}

pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Checkpoint::open(path.as_ref().to_str().unwrap(), &crate::formats())
}

/// `text`, as a `config.json`.
pub fn read(text: &str) -> Result<Config> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config.json");
    fs::write(&path, text).unwrap();
    Config::read(&path, &crate::formats())
}

/// A folder whose tensors are one value each, of four bytes.
pub fn folder(config: Value, tensors: &[(&str, Dtype, f32)]) -> TempDir {
    let views = tensors.iter().map(|(name, dtype, value)| {
        (name, TensorView::new(*dtype, vec![1, 1], bytemuck::bytes_of(value)).unwrap())
    });
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// Writes every tensor to a GGUF file, and opens that.
pub fn export(checkpoint: &Checkpoint, path: &Path) -> Result<Checkpoint> {
    let roles = checkpoint.names().map(|name| (name.into(), Role::Values)).collect();
    let mut text = Fields::default();
    text.set("tokenizer.ggml.model", "none");
    Export { checkpoint, roles: &roles, mix: "f16".parse().unwrap(), text }.write(path, |_, _| ())?;
    open(path)
}

/// A copy of one of the test models' folders, to be spoilt.
pub fn copy(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(data(name)).unwrap().map(std::io::Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

/// Opens `bytes` as a GGUF file, which lives on as long as the checkpoint holds it open.
pub fn open_gguf(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    open(path)
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: std::result::Result<T, impl std::error::Error>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

#[track_caller]
pub fn assert_same_weights(ours: &Checkpoint, theirs: &Checkpoint, tolerance: f32) {
    assert_eq!(ours.names().collect::<Vec<_>>(), theirs.names().collect::<Vec<_>>());
    assert!(ours.names().count() > 0);
    for name in ours.names() {
        let (our, their) = (ours.tensor(name).unwrap(), theirs.tensor(name).unwrap());
        assert_eq!(our.shape(), their.shape(), "{name}");
        assert_eq!(our.shape(), ours.info(name).unwrap().shape, "{name}");
        for (i, (our, their)) in our.to_f32().into_iter().zip(their.to_f32()).enumerate() {
            assert!((our - their).abs() <= tolerance, "{name}[{i}] is {our}, not {their}");
        }
    }
}

/// To the precision of f32, in which the references work.
#[track_caller]
pub fn assert_close(ours: &[f64], theirs: &[f64]) {
    let close = ours.iter().zip(theirs).all(|(our, their)| (our / their - 1.0).abs() < 1e-6);
    assert!(close && ours.len() == theirs.len(), "{ours:?} is not {theirs:?}");
}

#[track_caller]
pub fn assert_same_rotary(ours: &Rotary, theirs: &Rotary) {
    assert_close(&ours.frequencies, &theirs.frequencies);
    assert_close(&[ours.factor.into()], &[theirs.factor.into()]);
    let (ours, theirs) = (ours.long.clone().unwrap_or_default(), theirs.long.clone().unwrap_or_default());
    assert_eq!(ours.0, theirs.0, "the length beyond which the frequencies change");
    assert_close(&ours.1, &theirs.1);
}

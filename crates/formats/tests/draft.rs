use std::fs;
use std::io::{ErrorKind, Write};

use portfire_formats::Draft;
use tempfile::TempDir;

#[test]
fn of_two_drafts_for_a_new_file_only_the_first_to_end_gets_the_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let [slow, quick, replacement, dropped] = ["slow", "quick", "replacement", "dropped"].map(|text| {
        let draft = Draft::beside(&path).unwrap();
        draft.file().write_all(text.as_bytes()).unwrap();
        draft
    });
    assert!(!path.exists());
    quick.create_new().unwrap();
    assert_eq!(slow.create_new().unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(fs::read_to_string(&path).unwrap(), "quick");
    replacement.replace().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "replacement");
    drop(dropped);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

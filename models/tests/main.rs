//! How the built-in families read and write their files. Their models run in the repository's `tests`.

mod files;
#[allow(dead_code, reason = "the tests of `formats` use the rest")]
#[path = "../../crates/formats/tests/gguf_writer.rs"]
mod gguf_writer;
mod settings;
#[allow(dead_code, reason = "the tests of `formats` use the rest")]
#[path = "../../crates/formats/tests/support.rs"]
mod support;
mod synthetic;

fn formats() -> Vec<portfire_formats::Format> {
    portfire_models::FAMILIES.iter().map(|family| family.format).collect()
}

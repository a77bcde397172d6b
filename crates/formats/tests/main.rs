//! The crate as its users see it.

mod activations;
mod blocks;
mod config;
mod draft;
mod experts;
mod families;
mod gguf;
mod gguf_writer;
mod mutations;
mod pooling;
mod rope;
mod safetensors;
mod support;
mod synthetic;

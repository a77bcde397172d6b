//! The whole product, through the library and the command. Run these with `scripts/test`.

mod agreement;
mod amd;
mod audio;
mod bad_input;
mod bench;
mod cache;
mod chat;
mod consistency;
mod custom;
mod embed;
mod examples;
mod experts;
mod families;
mod generate;
mod hub;
mod open_layers;
mod outputs;
mod python;
mod quantize;
mod range;
mod rope;
mod scripts;
mod server;
mod split;
mod support;
mod whisper;

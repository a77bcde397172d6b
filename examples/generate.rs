//! Continues a text: `cargo run --release --example generate -- MODEL "Once upon a time"`.

use portfire::{Engine, Options, Settings};

fn main() -> anyhow::Result<()> {
    let [_, model, text] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: generate MODEL TEXT")
    };
    let engine = Engine::load(model, &Options::default())?;

    let mut settings = Settings::greedy();
    settings.max_tokens = Some(32);
    let completion = engine.generate(&engine.encode(text)?, &settings)?;

    println!("{text}{}", completion.text);
    eprintln!("{} on {}", completion.stats, engine.device());
    Ok(())
}

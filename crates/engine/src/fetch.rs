//! From a model's name to its files, with no download of weights that could not be run.

use std::cell::RefCell;

use portfire_formats::{Activation, Checkpoint, Config};
use portfire_hub::Progress;

use crate::registry::{self, Builder};
use crate::{Result, progress};

/// Opens a model of any kind that is supported.
pub fn any(model: &str) -> Result<Checkpoint> {
    open(model, registry::builder)
}

/// `accept` is asked only before a download, and refuses a model of the wrong kind.
pub(crate) fn open<T>(model: &str, accept: impl FnOnce(&Config) -> Result<T>) -> Result<Checkpoint> {
    let latest = RefCell::new(None);
    let show = |Progress { file, done, size }: Progress| {
        let mut latest = latest.borrow_mut();
        latest.take_if(|(shown, _)| shown != file);
        let (_, task) = latest.get_or_insert_with(|| {
            let task = progress::try_begin(file).unwrap_or_else(|| {
                log::info!("downloading {file} of {model} ({})", progress::size(size));
                Box::new(())
            });
            (file.to_owned(), task)
        });
        task.advance(done, size);
    };
    let vet = |config: &Config| accept(config).and_then(|_| check_settings(config));
    portfire_hub::open(model, &registry::formats(), vet, &show)
}

/// What a built-in model would refuse as it loads. A user's own may read these settings its own way.
fn check_settings(config: &Config) -> Result<()> {
    if !registry::is_built_in(config) {
        return Ok(());
    }
    config.get::<Activation>("hidden_act")?;
    if let (Builder::Decoder(_), Some(head_dim)) = (registry::builder(config)?, config.get("head_dim")?) {
        config.rotary(head_dim, 0)?;
    }
    Ok(())
}

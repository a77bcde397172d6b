//! `portfire tune`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;

use crate::flags::PlacementFlags;

#[derive(Args)]
pub struct Arguments {
    /// A language model, as for `generate`: the one that you run most
    #[arg(short, long)]
    model: String,
    #[command(flatten)]
    placement: PlacementFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (model, options) = (&arguments.model, arguments.placement.options());
    #[cfg(feature = "gpu")]
    if let Some(tuned) = portfire_engine::tuning::tune(model, &options)? {
        return Ok(show(&tuned, &mut io::stdout())?);
    }
    portfire_engine::device::choose(&options.device)?;
    portfire_engine::fetch::any(model)?;
    Ok(writeln!(io::stdout(), "There is nothing to tune: only the fused kernels on a GPU have shapes.")?)
}

#[cfg(feature = "gpu")]
fn show(tuned: &portfire_engine::tuning::Tuned, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}: {}", tuned.card, tuned.card.description())?;
    for chosen in &tuned.chosen {
        writeln!(out, "{}", chosen.kernel())?;
        for trial in tuned.trials.iter().filter(|trial| trial.shape.kernel() == chosen.kernel()) {
            let outcome = match &trial.outcome {
                Ok(_) if !tuned.card.has_real_speed() => "right".into(),
                Ok(seconds) => format!("{:7.2} ms a step", 1e3 * seconds),
                Err(error) => format!("not usable: {error}"),
            };
            writeln!(
                out,
                "  {} {:48} {outcome}",
                if trial.shape == *chosen { '*' } else { ' ' },
                trial.shape
            )?;
        }
    }
    writeln!(out, "Those marked are saved in {}", tuned.path.display())
}

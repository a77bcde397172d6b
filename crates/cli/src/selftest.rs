//! `portfire selftest`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use portfire_engine::selftest::SelfTest;

use crate::flags::DeviceFlags;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    device: DeviceFlags,
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let test = SelfTest::open(&arguments.device.device, arguments.device.kernels.into())?;
    let (card, mut out) = (&test.card, io::stdout());
    writeln!(
        out,
        "portfire {} on {card}: {}, {}",
        env!("CARGO_PKG_VERSION"),
        card.description(),
        card.runtime
    )?;
    let (mut passed, mut failed) = (0, 0);
    for verdict in test.run(&arguments.only) {
        let (count, mark) = if verdict.passed() { (&mut passed, "ok") } else { (&mut failed, "FAILED") };
        *count += 1;
        match &verdict.error {
            Ok(error) => {
                writeln!(out, "{mark:6} {error:7.1e} of {:7.1e}  {}", verdict.tolerance, verdict.name)?
            }
            Err(error) => writeln!(out, "{mark:6} {}: {error}", verdict.name)?,
        }
    }
    ensure!(passed + failed > 0, "no case has `{}` in its name", arguments.only);
    writeln!(out, "{passed} passed, {failed} failed")?;
    ensure!(failed == 0, "{failed} of the cases failed on {card}");
    Ok(())
}

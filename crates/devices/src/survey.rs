//! The report of `portfire doctor`.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::choice::{automatic, obstacles};
use crate::probe::{Machine, ThisMachine};
use crate::{Backend, Card, Problem, host};

/// Everything that was found. It displays as a report fit to paste into a bug report.
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    /// Portfire's version.
    pub version: &'static str,
    /// The operating system.
    pub system: String,
    /// The device that `auto` takes, as in `hip:1`.
    pub auto: String,
    #[serde(rename = "devices", serialize_with = "with_names_and_kernels")]
    pub cards: Vec<Card>,
    /// What keeps a GPU that is fitted from being used, the cards' own problems included.
    pub problems: Vec<Problem>,
    /// Why the other backends offer nothing: no fault, since no GPU is known to need them.
    pub unused: Vec<Problem>,
}

impl Survey {
    pub fn take() -> Self {
        Self::of(&ThisMachine)
    }

    pub(crate) fn of(machine: &impl Machine) -> Self {
        let problems = obstacles(machine, &Backend::ALL);
        let (mut cards, mut unused) = (Vec::new(), Vec::new());
        for backend in Backend::ALL {
            match machine.list(backend) {
                Ok(found) => cards.extend(found),
                Err(reason) if problems.iter().any(|problem| problem.what.ends_with(&reason.what)) => {}
                Err(reason) => unused.push(Problem::new(format!("{backend}: {}", reason.what), reason.fix)),
            }
        }
        let auto = automatic(machine).to_string();
        Self { version: env!("CARGO_PKG_VERSION"), system: host::system(), auto, cards, problems, unused }
    }
}

fn with_names_and_kernels<S: Serializer>(cards: &[Card], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Entry<'a> {
        device: String,
        #[serde(flatten)]
        card: &'a Card,
        kernels: Option<&'static str>,
    }
    let kernels = |card: &Card| card.problem.is_none().then(|| card.kernels());
    serializer.collect_seq(cards.iter().map(|card| Entry {
        device: card.to_string(),
        card,
        kernels: kernels(card),
    }))
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Portfire {} on {}\n\nDevices", self.version, self.system)?;
        for card in &self.cards {
            writeln!(f, "  {card:<9} {}", card.description())?;
            writeln!(f, "            runtime: {}", card.runtime)?;
            match &card.problem {
                None => writeln!(f, "            kernels: {}", card.kernels())?,
                Some(problem) => writeln!(f, "            unusable: {}", problem.what)?,
            }
        }
        for (heading, problems) in [("Problems", &self.problems), ("Not in use", &self.unused)] {
            if !problems.is_empty() {
                writeln!(f, "\n{heading}")?;
            }
            for Problem { what, fix } in problems {
                writeln!(f, "  {what}\n    {fix}")?;
            }
        }
        write!(f, "\n`auto` takes {}.", self.auto)
    }
}

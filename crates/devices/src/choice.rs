//! From a request to a device.

use std::cmp::Reverse;

use crate::probe::{Machine, ThisMachine, Vendor};
use crate::{Backend, Card, Error, Kind, Problem, Request, host, nvidia};

/// The device for `request`, with the libraries that CubeCL needs for it in place. For `auto`, each GPU that
/// is present but unusable is logged as a warning.
///
/// Call it early, before other threads read the environment: it sets `CUDA_PATH` for an NVIDIA card whose
/// headers CubeCL would not find.
pub fn choose(request: &Request) -> Result<Card, Error> {
    let card = match *request {
        Request::Auto => {
            let card = automatic(&ThisMachine);
            for problem in obstacles(&ThisMachine, backends_weighed(&card)) {
                log::warn!("{problem}");
            }
            card
        }
        Request::Named { backend, index } => named(&ThisMachine, backend, index)
            .map_err(|problem| Error::Unusable { request: *request, problem })?,
    };
    if card.backend == Backend::Cuda {
        nvidia::announce_headers();
    }
    log::info!("using {card}, {}", card.description());
    Ok(card)
}

/// The best usable card. Memory counts in whole GiB, so that of two like cards the first is taken.
fn best(cards: Vec<Card>) -> Option<Card> {
    let rank =
        |card: &Card| (card.kind, card.backend == Backend::Vulkan, Reverse(card.memory.div_ceil(1 << 30)));
    cards.into_iter().filter(|card| card.problem.is_none()).min_by_key(rank)
}

/// Whether nothing that Vulkan might find could be better, so that it need not be started.
fn is_unbeatable(card: &Card) -> bool {
    card.kind == Kind::Discrete && card.backend != Backend::Vulkan
}

fn backends_weighed(chosen: &Card) -> &'static [Backend] {
    if is_unbeatable(chosen) { &[Backend::Cuda, Backend::Hip] } else { &Backend::ALL }
}

pub(crate) fn automatic(machine: &impl Machine) -> Card {
    let best_of = |backends: &[Backend]| {
        best(backends.iter().flat_map(|&backend| machine.list(backend).unwrap_or_default()).collect())
    };
    let unbeatable = best_of(&[Backend::Cuda, Backend::Hip]).filter(is_unbeatable);
    unbeatable.or_else(|| best_of(&Backend::ALL)).unwrap_or_else(host::processor)
}

fn named(machine: &impl Machine, backend: Backend, index: Option<usize>) -> Result<Card, Problem> {
    let cards = machine.list(backend)?;
    let index = index.or_else(|| best(cards.clone()).map(|card| card.index)).unwrap_or(0);
    let Some(card) = cards.iter().find(|card| card.index == index) else {
        let names: Vec<_> = cards.iter().map(|card| format!("{card} ({})", card.name)).collect();
        return Err(Problem::new("there is no such device", format!("use {}", names.join(" or "))));
    };
    card.problem.clone().map_or_else(|| Ok(card.clone()), Err)
}

/// What keeps `backends` from the GPUs that are fitted. A missing runtime with no card to serve is no obstacle.
pub(crate) fn obstacles(machine: &impl Machine, backends: &[Backend]) -> Vec<Problem> {
    let listings: Vec<_> = backends.iter().map(|&backend| (backend, machine.list(backend))).collect();
    let vendors = machine.vendors();
    let mut cards = listings.iter().flat_map(|(_, listing)| listing.iter().flatten());
    let has_gpu = cards.any(|card| card.kind < Kind::Processor && card.problem.is_none());

    let mut problems = Vec::new();
    for (backend, listing) in listings {
        let (subject, problem) = match (backend, listing) {
            (_, Ok(cards)) => {
                problems
                    .extend(cards.iter().filter(|card| card.kind != Kind::Software).filter_map(card_problem));
                continue;
            }
            (Backend::Cuda, Err(problem)) if vendors.contains(&Vendor::Nvidia) => ("an NVIDIA GPU", problem),
            (Backend::Hip, Err(problem)) if vendors.contains(&Vendor::Amd) => ("an AMD GPU", problem),
            (Backend::Vulkan, Err(problem)) if !vendors.is_empty() && !has_gpu => ("a GPU", problem),
            _ => continue,
        };
        problems.push(Problem::new(format!("this machine has {subject}, but {}", problem.what), problem.fix));
    }
    problems
}

fn card_problem(card: &Card) -> Option<Problem> {
    let Problem { what, fix } = card.problem.as_ref()?;
    Some(Problem::new(format!("cannot use {card} ({}): {what}", card.name), fix))
}

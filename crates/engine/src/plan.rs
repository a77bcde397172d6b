//! Fitting a measured model to its devices, telling the user the outcome, and loading it there.

use std::rc::Rc;

use portfire_devices::{Backend, Card};
use portfire_nn::{
    Cache, Capacity, DeviceMap, ExpertLayer, Kernels, KvCache, Ledger, Offload, Placement, Stage,
};

use crate::load::Loader;
use crate::memory::{self, Fit, Reach, Room, Wanted};
use crate::registry::Build;
use crate::{DeviceChoice, Error, Result, Split, device, progress};

/// For what the driver and the allocator's pools hold beyond the tensors.
const SLACK: usize = 256 << 20;
/// The most that a driver is taken to hold for a process that has allocated nothing.
const DRIVER_CONTEXT: u64 = 640 << 20;

pub struct MemoryPlan {
    pub capacity: Capacity,
    pub device_map: DeviceMap,
    /// Those that have some of the model.
    pub cards: Vec<Card>,
    /// Bytes that the model may take and does not, of the card that has the fewest.
    pub spare: u64,
    /// Those that it was given for one step.
    pub workspace: u64,
}

/// What a model asks of its plan.
#[derive(Clone, Copy, Debug)]
pub struct Demands {
    pub capacity: Capacity,
    /// Whether its context may not be shrunk.
    pub is_firm: bool,
    pub vocabulary: usize,
    /// The most rows of logits in a step.
    pub outputs: usize,
    /// The ways out of a refusal, where they are not a language model's.
    pub advice: Option<&'static str>,
}

impl Demands {
    pub fn with_window_of(self, ledger: &Ledger) -> Self {
        Self { capacity: self.capacity.with_window_of(&ledger.state.attention), ..self }
    }

    fn wanted(&self) -> Wanted {
        Wanted { context: self.capacity.context, is_firm: self.is_firm, pool: self.capacity.pool }
    }

    /// The bytes of one step.
    pub fn workspace(&self, ledger: &Ledger, is_gpu: bool) -> u64 {
        let step = 2 * self.capacity.step_tokens * ledger.widest(self.vocabulary)
            + 4 * self.outputs * self.vocabulary;
        (step * size_of::<f32>() + if is_gpu { SLACK } else { 0 }) as u64
    }
}

/// A device, and the model as it would lie there.
struct Candidate<'a> {
    card: Card,
    placement: Placement,
    ledger: &'a Ledger,
    available: u64,
}

impl Loader<'_> {
    /// `ledger` is the model's on the first device.
    pub fn plan<M: ?Sized>(&self, build: &Build<M>, ledger: &Ledger, demands: Demands) -> Result<MemoryPlan> {
        let demands = demands.with_window_of(ledger);
        let (wanted, context, blocks) = (demands.wanted(), demands.capacity.context, blocks_of(ledger));
        let first = self.candidate(self.card.clone(), self.placement.clone(), ledger);
        let mut others = self.further_cards(ledger, demands);
        if !others.is_empty() && ledger.state.looks_ahead() {
            log::warn!("a model with an encoder is not split, so it has only {}", self.card);
            others.clear();
        }
        let placements: Vec<_> =
            others.iter().map(|card| device::open(card, self.options.kernels)).collect::<Result<_>>()?;
        let ledgers = placements
            .iter()
            .map(|placement| Ok(self.source(&DeviceMap::on(placement)).measure(&**build)?.0));
        let ledgers: Vec<_> = ledgers.collect::<Result<_>>()?;
        let others = others.into_iter().zip(placements).zip(&ledgers);
        let others = others.map(|((card, placement), ledger)| self.candidate(card, placement, ledger));
        let candidates: Vec<_> = [first].into_iter().chain(others).collect();

        let rooms: Vec<_> =
            candidates.iter().map(|candidate| self.room(candidate, &blocks, &demands)).collect();
        let fit = if self.options.must_fit { memory::fit_on_cards } else { memory::fit };
        let fit = fit(&rooms, wanted).ok_or_else(|| refuse(&rooms, wanted, demands.advice))?;
        if fit.context < context {
            let names: Vec<_> = rooms[..fit.shares.len()]
                .iter()
                .map(|room| format!("{} on {}", progress::size(room.available), room.name))
                .collect();
            let cause = if fit.reach != Reach::Cards && fit.context == memory::CRAMPED_DEFAULT {
                "since some weights are in host memory".into()
            } else {
                format!("to fit in {}", names.join(" and "))
            };
            log::warn!("the context is {} tokens, not {context}, {cause}", fit.context);
        }
        let (stages, cards) = self.stages(&candidates, &blocks, &fit);
        let device_map = DeviceMap {
            carries: !ledger.has_own_tensors,
            #[cfg(feature = "gpu")]
            relay: portfire_nn::Relay::open(&cards, &stages)?.map(Rc::new),
            ..DeviceMap::new(stages)
        };
        let on_cards =
            fit.shares.iter().zip(&rooms).filter(|(share, room)| room.is_gpu && !share.blocks.is_empty());
        Ok(MemoryPlan {
            capacity: Capacity { context: fit.context, pool: fit.pool, ..demands.capacity },
            device_map,
            cards,
            spare: on_cards.map(|(share, _)| share.spare).fold(fit.shares[0].spare, u64::min),
            workspace: rooms[0].workspace,
        })
    }

    /// Beside the first. Unless they are named, they are left alone if they are not needed: opening one takes time,
    /// and some of its memory.
    pub fn further_cards(&self, ledger: &Ledger, demands: Demands) -> Vec<Card> {
        let (first, blocks) =
            (self.candidate(self.card.clone(), self.placement.clone(), ledger), blocks_of(ledger));
        let demands = demands.with_window_of(ledger);
        let fits =
            || memory::fit_on_cards(&[self.room(&first, &blocks, &demands)], demands.wanted()).is_some();
        if self.options.device == DeviceChoice::default() && !fits() {
            return portfire_devices::companions(&self.card);
        }
        self.others.clone()
    }

    /// The bytes that the first device has to give.
    pub fn available(&self) -> u64 {
        self.candidate(self.card.clone(), self.placement.clone(), &Ledger::default()).available
    }

    /// For one rank's part of a model, all of which must lie in so many bytes of the first device. Otherwise, why not.
    pub fn fit_rank(
        &self,
        ledger: &Ledger,
        demands: Demands,
        available: u64,
    ) -> std::result::Result<Fit, String> {
        let (demands, blocks) = (demands.with_window_of(ledger), blocks_of(ledger));
        let own = Candidate { card: self.card.clone(), placement: self.placement.clone(), ledger, available };
        let rooms = [Room { fewest_experts: None, ..self.room(&own, &blocks, &demands) }];
        let is_forced = self.options.split == Split::Tensor && !self.options.must_fit;
        let fit = if is_forced { memory::fit } else { memory::fit_on_cards }(&rooms, demands.wanted());
        fit.filter(|fit| fit.reach == Reach::Cards).ok_or_else(|| memory::refusal(&rooms, demands.wanted()).0)
    }

    pub fn load<M: ?Sized>(
        &self,
        build: &Build<M>,
        ledger: &Ledger,
        plan: &MemoryPlan,
    ) -> Result<(Box<M>, Rc<Cache>)> {
        let task = progress::begin("loading");
        let model = self
            .source(&plan.device_map)
            .load(&**build, &|bytes| task.advance(bytes as u64, ledger.bytes as u64))?;
        drop(task);
        let cache = Cache::new(plan.device_map.clone(), &ledger.state, plan.capacity);
        if self.kernels(&cache) == "mixed" {
            if plan.capacity.values != KvCache::F16 {
                return Err(Error::Input(
                    "this model's heads are too long for a quantised cache on a GPU".into(),
                ));
            }
            log::warn!(
                "this model's heads are too long for the fused attention: it runs as its slower plain reference"
            );
        }
        Ok((model, Rc::new(cache)))
    }

    fn candidate<'a>(&self, card: Card, placement: Placement, ledger: &'a Ledger) -> Candidate<'a> {
        let mut available = card.free_memory();
        if let Some(cap) = self.options.gpu_memory.filter(|_| card.backend != Backend::Cpu) {
            // The cap is on all that this process holds. A driver does not say which part of the card that is.
            let other_models = placement.device.memory_pool_usage().map_or(0, |usage| usage.bytes_in_use);
            available =
                available.min(cap.saturating_sub(card.used_memory().min(other_models + DRIVER_CONTEXT)));
        }
        Candidate { card, placement, ledger, available }
    }

    fn room<'a>(&self, candidate: &'a Candidate, blocks: &'a [Option<usize>], demands: &Demands) -> Room<'a> {
        let (Candidate { card, placement, ledger, .. }, capacity) = (candidate, demands.capacity);
        let is_gpu = card.backend != Backend::Cpu;
        let can_offload = is_gpu && self.options.kernels == Kernels::Fused && !ledger.experts.is_empty();
        let is_capped = self.options.expert_share.is_some_and(|share| share < 1.0);
        let sizes = |block: &Option<usize>| {
            [ledger.blocks.get(block).copied().unwrap_or(0), all_bytes(&experts_of(ledger, &[*block]))]
                .map(|bytes| bytes as u64)
        };
        let shapes: Vec<_> = blocks.iter().map(|&block| ledger.state.of_block(block)).collect();
        let cache = move |context, pool| {
            shapes
                .iter()
                .map(|shapes| shapes.measure(placement, Capacity { context, pool, ..capacity }))
                .collect()
        };
        Room {
            name: card.to_string(),
            is_gpu,
            available: candidate.available,
            workspace: demands.workspace(ledger, is_gpu),
            reserve: if card.to_string() == self.card.to_string() { self.reserve } else { 0 },
            blocks: blocks.iter().map(sizes).collect(),
            fewest_experts: can_offload.then(|| ExpertLayer::fewest_bytes(&ledger.experts) as u64),
            must_offload: can_offload
                && (is_capped || ledger.experts.iter().any(|layer| !layer.is_addressable)),
            cache: Box::new(cache),
        }
    }

    fn stages(
        &self,
        candidates: &[Candidate],
        blocks: &[Option<usize>],
        fit: &Fit,
    ) -> (Vec<Stage>, Vec<Card>) {
        let used: Vec<_> =
            candidates.iter().zip(&fit.shares).filter(|(_, share)| !share.blocks.is_empty()).collect();
        // The CPU's layers and the cards' experts share the host, of which the system keeps a tenth.
        let host_copies = || {
            let on_cpu = used.iter().filter(|(candidate, _)| candidate.card.backend == Backend::Cpu);
            let layers: usize = on_cpu
                .flat_map(|(cpu, share)| {
                    blocks[share.blocks.clone()].iter().filter_map(|block| cpu.ledger.blocks.get(block))
                })
                .sum();
            let room = (portfire_devices::host_memory() / 10 * 9) as usize;
            room.saturating_sub(layers) / all_bytes(&candidates[0].ledger.experts)
        };
        let stage = |(Candidate { card, placement, ledger, .. }, share): &(&Candidate, &memory::Share)| {
            let (own, misses) = (&blocks[share.blocks.clone()], self.options.misses);
            let layers = experts_of(ledger, own);
            let (all, fewest) = (all_bytes(&layers), ExpertLayer::fewest_bytes(&layers));
            let most = (all as f64 * self.options.expert_share.unwrap_or(1.0)) as usize;
            let room = share.store.map(|room| most.min(room as usize).max(fewest));
            let room = room.filter(|&room| room < all || layers.iter().any(|layer| !layer.is_addressable));
            if fit.reach != Reach::Cards || used.len() > 1 {
                log::info!("{}", describe(card, ledger, own, room, all));
            }
            let offload = room.map(|room| Offload {
                card: card.clone(),
                layers,
                room,
                misses,
                host_copies: host_copies(),
            });
            (Stage::new(placement.clone(), own[0], offload), card.clone())
        };
        used.iter().map(stage).unzip()
    }
}

/// In order, beginning with what lies outside the layers.
fn blocks_of(ledger: &Ledger) -> Vec<Option<usize>> {
    [None].into_iter().chain(ledger.blocks.keys().copied().filter(Option::is_some)).collect()
}

fn experts_of(ledger: &Ledger, blocks: &[Option<usize>]) -> Vec<ExpertLayer> {
    ledger.experts.iter().filter(|layer| blocks.contains(&layer.block)).copied().collect()
}

fn all_bytes(layers: &[ExpertLayer]) -> usize {
    layers.iter().map(|layer| layer.count * layer.bytes).sum()
}

/// `hip:0 has layers 0 to 47 (1.10 GiB), and room for 33% of their 16.2 GiB of experts`.
fn describe(
    card: &Card,
    ledger: &Ledger,
    blocks: &[Option<usize>],
    store: Option<usize>,
    experts: usize,
) -> String {
    let numbers: Vec<usize> = blocks.iter().flatten().copied().collect();
    let layers = match numbers[..] {
        [] => "the embeddings and the head".into(),
        [only] => format!("layer {only}"),
        [first, .., last] => format!("layers {first} to {last}"),
    };
    let weights: usize = blocks.iter().filter_map(|block| ledger.blocks.get(block)).sum();
    let size = |bytes: usize| progress::size(bytes as u64);
    match store {
        Some(room) => format!(
            "{card} has {layers} ({}), and room for {}% of their {} of experts",
            size(weights),
            100 * room / experts,
            size(experts)
        ),
        None => format!("{card} has {layers} ({})", size(weights + experts)),
    }
}

fn refuse(rooms: &[Room], wanted: Wanted, advice: Option<&str>) -> Error {
    let (reason, longest) = memory::refusal(rooms, wanted);
    let shorter = if longest > 0 { format!("--context {longest}, ") } else { String::new() };
    let names: Vec<&str> = rooms.iter().map(|room| &room.name[..]).collect();
    let wider = if rooms.iter().all(|room| room.is_gpu) {
        format!("--device {},cpu", names.join(","))
    } else {
        "another --device".into()
    };
    let usual = format!("{shorter}--kv-cache q8_0, --quant q4_0, a smaller file or {wider}");
    Error::Memory(format!("{reason}\n  try {}", advice.unwrap_or(&usual)))
}

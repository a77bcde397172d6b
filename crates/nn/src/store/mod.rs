//! Experts that outgrow their card: all of them in host memory, and the latest used on the card too.

mod backing;
mod bank;
mod helper;

use std::cell::{Cell, OnceCell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::Tensor;
use cubecl::server::Handle;
use portfire_cpu::Pick;
use portfire_kernels::{Demand, Errand, Gpu, Input, NO_SLOT, Placed, Routes, Transform};
use portfire_layout::StoredExpert;

use crate::ops::{Mixture, tensor_beside};
use crate::{Error, ExpertCounts, Offload, Placement, Result, buffer_of};
use backing::Backing;
use bank::Bank;
use helper::Helper;

/// A prompt with this many picks for each expert is taken to need them all.
const PASSING_PICKS: usize = 4;

pub struct Store {
    pub(crate) gpu: Gpu,
    second_stream: Gpu,
    placement: Placement,
    offload: Offload,
    banks: RefCell<Vec<Bank>>,
    /// For each layer that has been loaded.
    backings: RefCell<Vec<Backing>>,
    /// A layer whose experts are on their way, on the second stream.
    ahead: Cell<Option<(usize, Placed)>>,
    /// Where experts are both pinned and on the CPU.
    helper: OnceCell<Option<Helper>>,
    /// What the helper is working on, with its layer.
    errand: RefCell<Option<(usize, Errand)>>,
    is_repeatable: Cell<bool>,
    counts: Cell<ExpertCounts>,
}

impl Store {
    pub fn new(placement: &Placement, offload: Offload) -> Self {
        let gpu = placement.gpu().expect("experts are offloaded only from a card").clone();
        Self {
            banks: bank::furnish(placement, &gpu, &offload).into(),
            second_stream: gpu.second_stream(),
            gpu,
            placement: placement.clone(),
            offload,
            backings: RefCell::default(),
            ahead: Cell::default(),
            helper: OnceCell::new(),
            errand: RefCell::default(),
            is_repeatable: Cell::default(),
            counts: Cell::default(),
        }
    }

    /// Takes the next of the layers that were planned for, and gives its number.
    pub fn add_layer(&self, experts: &[StoredExpert]) -> portfire_core::Result<usize> {
        let (banks, mut backings) = (self.banks.borrow(), self.backings.borrow_mut());
        let (layer, bank) = (backings.len(), bank_of(&banks, backings.len()));
        let backing = match backings.last() {
            Some(last) => Backing::like(last, &self.offload.card, bank, experts)?,
            None => Backing::soonest(&self.gpu, &self.offload, bank, experts)?,
        };
        if !backing.is_pinned() && backings.last().is_some_and(Backing::is_pinned) {
            // The driver has no more to pin, and CubeCL needs a little for each transfer.
            backings.iter_mut().for_each(|earlier| earlier.pinned = None);
        }
        if backing.on_cpu.is_some() {
            self.helper.get_or_init(|| backing.is_pinned().then(|| Helper::start(&self.offload)).flatten());
            // Few misses will be copied, so an empty store would stay so for long.
            let share = 0..bank.pool.slots() / bank.layers.len();
            backing.supply(&self.gpu, bank, &bank.lru.place(&self.gpu, layer, Demand::Ahead, share, 1.0))?;
        }
        backings.push(backing);
        if backings.len() == self.offload.layers.len() {
            Backing::time_again(&mut backings, &self.offload, bank_of(&banks, 0));
        }
        Ok(layer)
    }

    pub fn reads_back(&self) -> bool {
        !self.backings.borrow().iter().all(Backing::is_pinned)
    }

    pub fn uses_cpu(&self) -> bool {
        self.backings.borrow().iter().any(|backing| backing.on_cpu.is_some())
    }

    /// The CPU rounds otherwise, so the helper gets no misses while results are to be repeatable. Says whether they were.
    pub fn set_repeatable(&self, is_so: bool) -> bool {
        let was_so = self.is_repeatable.replace(is_so);
        if was_so != is_so && self.helper().is_some() {
            self.banks.borrow().iter().for_each(|bank| bank.lru.admit_all(&self.gpu, is_so));
        }
        was_so
    }

    /// As `ExpertPool::mix`, wherever the experts are. The sum is whole only after [`collect`](Self::collect).
    pub(crate) fn mix(
        &self,
        layer: usize,
        input: Input,
        routes: &Routes,
        mixture: &Mixture,
        mut sum: Option<Handle>,
    ) -> Handle {
        let (banks, backings, gpu) = (self.banks.borrow(), self.backings.borrow(), &self.gpu);
        let (bank, backing) = (bank_of(&banks, layer), &backings[layer]);
        let (experts, picks, slots) = (bank.experts, routes.count(), bank.pool.slots());
        let is_passing = !mixture.is_decode && picks >= PASSING_PICKS * experts;
        let demand = if is_passing { Demand::Passing(routes) } else { Demand::Picked(routes) };
        let biases = mixture.card_biases();
        let on_card = |placed: &Placed, sum: Option<&Handle>| {
            bank.pool.mix(input, routes, placed, mixture.shape.activation, biases.as_ref(), sum)
        };
        let place = |range, admitted| bank.lru.place(gpu, layer, demand, range, admitted);
        let supply =
            |placed: &Placed| backing.supply(gpu, bank, placed).unwrap_or_else(|error| panic!("{error}"));
        let bring = |range, admitted| {
            let placed = place(range, admitted);
            supply(&placed);
            placed
        };

        let ahead = self.ahead.take().inspect(|_| gpu.wait_for(&self.second_stream));
        if let Some((on_cpu, admitted)) = backing.for_cpu(picks.div_ceil(experts)) {
            if !backing.is_pinned() {
                let placed = bring(0..experts, admitted);
                let (x, missed) = self.read_misses(input, routes, &placed);
                return self.add_from_cpu(
                    on_cpu,
                    input,
                    (x, missed),
                    mixture,
                    on_card(&placed, sum.as_ref()),
                );
            } else if let Some(helper) = self.helper()
                && input.tokens <= helper::MAX_TOKENS
                && picks <= slots
                && self.errand.borrow().is_none()
            {
                let placed = place(0..experts, admitted);
                let errand = helper.send(gpu, (layer, on_cpu, mixture), input, routes, &placed);
                self.errand.replace(Some((layer, errand)));
                supply(&placed);
                return on_card(&placed, sum.as_ref());
            }
        }
        let mut ready = ahead.filter(|ahead| is_passing && ahead.0 == layer).map(|ahead| ahead.1);
        // More experts than there are slots take turns.
        let turn = if picks <= slots { experts } else { slots };
        for first in (0..experts).step_by(turn) {
            let placed = ready.take().unwrap_or_else(|| bring(first..first + turn, 1.0));
            if is_passing && first == 0 && backings.get(layer + 1).is_some_and(Backing::is_pinned) {
                self.start_ahead(layer + 1, bank_of(&banks, layer + 1), &backings[layer + 1]);
            }
            sum = Some(on_card(&placed, sum.as_ref()));
        }
        sum.expect("a layer has experts")
    }

    /// `sum` plus what the helper has computed for this layer, if it was asked to.
    pub(crate) fn collect(&self, layer: usize, sum: Tensor<2>) -> Tensor<2> {
        let Some((_, errand)) = self.errand.borrow_mut().take_if(|own| own.0 == layer) else { return sum };
        tensor_beside(&sum, sum.dims(), errand.collect(&self.gpu, &buffer_of(sum.clone())))
    }

    fn helper(&self) -> Option<&Helper> {
        self.helper.get()?.as_ref()
    }

    fn start_ahead(&self, layer: usize, bank: &Bank, backing: &Backing) {
        if bank.pool.slots() >= 2 * bank.experts {
            let stream = &self.second_stream;
            stream.wait_for(&self.gpu);
            let placed = bank.lru.place(stream, layer, Demand::Ahead, 0..bank.experts, 1.0);
            backing.supply(stream, bank, &placed).expect("pinned experts are read from no file");
            self.ahead.set(Some((layer, placed)));
        }
    }

    /// The experts' input, and the picks that have no slot.
    fn read_misses(&self, input: Input, routes: &Routes, placed: &Placed) -> (Vec<f32>, Vec<Pick>) {
        let buffers =
            [vec![input.transformed(&self.gpu, None), placed.slots()], routes.buffers().into()].concat();
        let buffers = self.gpu.client.read(buffers).unwrap_or_else(|error| panic!("{error}"));
        let [slots, experts, weights] =
            [1, 2, 3].map(|index| bytemuck::pod_collect_to_vec::<u8, u32>(&buffers[index]));
        let slotless = |&expert: &u32| if slots[expert as usize] == NO_SLOT { expert } else { NO_SLOT };
        let picks = experts.iter().map(slotless).zip(weights).take(routes.count());
        (bytemuck::pod_collect_to_vec(&buffers[0]), missed(picks, routes.count() / input.tokens))
    }

    /// Runs while the card works on its own share of `sum`.
    fn add_from_cpu(
        &self,
        experts: &portfire_cpu::Experts,
        input: Input,
        (x, missed): (Vec<f32>, Vec<Pick>),
        mixture: &Mixture,
        sum: Handle,
    ) -> Handle {
        if missed.is_empty() {
            return sum;
        }
        self.gpu.client.flush().unwrap_or_else(|error| panic!("{error}"));
        let mut outputs = vec![0.0; x.len()];
        experts.add_outputs(&x, missed, mixture.shape.activation, mixture.host_biases(), &mut outputs);
        let values = &self.gpu.client.create_from_slice(bytemuck::cast_slice(&outputs));
        Input { values, transform: Transform::None, ..input }.transformed(&self.gpu, Some(&sum))
    }

    pub fn counts(&self) -> Result<ExpertCounts> {
        for bank in &*self.banks.borrow() {
            self.counts.set(self.counts.get() + bank.new_counts(&self.gpu).map_err(Error::new)?);
        }
        Ok(self.counts.get())
    }

    /// Replaces every buffer on the card.
    pub fn renew(&self) {
        self.ahead.take().inspect(|_| self.gpu.wait_for(&self.second_stream));
        if let Some(helper) = self.helper() {
            self.wait();
            helper.await_clear_desk();
            self.errand.take();
        }
        let was_repeatable = self.is_repeatable.take();
        self.banks.take();
        self.banks.replace(bank::furnish(&self.placement, &self.gpu, &self.offload));
        self.set_repeatable(was_repeatable);
    }

    /// For all that is queued. A device that has failed does none of it.
    fn wait(&self) {
        for stream in [&self.gpu, &self.second_stream] {
            let _ = catch_unwind(AssertUnwindSafe(|| cubecl::future::block_on(stream.client.sync())));
        }
    }
}

impl Drop for Store {
    /// Queued kernels may still read the pinned memory, or wait for the helper.
    fn drop(&mut self) {
        self.wait();
    }
}

/// From each pick's expert, or `NO_SLOT` if the card has it, and the bits of its weight.
fn missed(picks: impl Iterator<Item = (u32, u32)>, active: usize) -> Vec<Pick> {
    let pick = |(at, (expert, weight)): (usize, (u32, u32))| Pick {
        token: at / active,
        expert: expert as usize,
        weight: f32::from_bits(weight),
    };
    picks.enumerate().filter(|(_, (expert, _))| *expert != NO_SLOT).map(pick).collect()
}

fn bank_of(banks: &[Bank], layer: usize) -> &Bank {
    banks.iter().find(|bank| bank.layers.contains(&layer)).expect("every layer has a bank")
}

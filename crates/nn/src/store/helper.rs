//! The thread that computes the misses which a card leaves on its desk. It calls no driver, so a card that waits for it
//! cannot hold it up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use portfire_cpu::{Experts, sparing};
use portfire_devices::Pinned;
use portfire_kernels::{Desk, Errand, Gpu, Input, Placed, Routes};

use crate::ops::Mixture;
use crate::{Activation, Offload};

/// In an errand. More than that share their experts, which are then worth copying.
pub const MAX_TOKENS: usize = 8;
/// The two threads that drive the card spin while they wait for it.
pub const SPARED_CORES: usize = 2;
/// Nothing can wake it. So it stays awake this long after an errand, and then naps for a share of its idle time.
const AWAKE: Duration = Duration::from_millis(5);
const NAP_DIVISOR: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(10);

pub struct Helper {
    office: Arc<Office>,
    thread: Option<JoinHandle<()>>,
}

struct Office {
    desk: Desk,
    memory: Pinned,
    layers: Vec<OnceLock<Layer>>,
    is_closed: AtomicBool,
}

struct Layer {
    experts: Arc<Experts>,
    width: usize,
    active: usize,
    activation: Activation,
    biases: Option<[Vec<f32>; 2]>,
}

impl Helper {
    /// `None` if the system refuses the memory or the thread.
    pub fn start(Offload { card, layers, .. }: &Offload) -> Option<Self> {
        let picks = MAX_TOKENS * layers.iter().map(|layer| layer.active).max()?;
        let desk = Desk { picks, values: MAX_TOKENS * layers.iter().map(|layer| layer.form.width).max()? };
        let (memory, layers) =
            (card.pin_for_all(4 * desk.words())?, layers.iter().map(|_| OnceLock::new()).collect());
        let office = Arc::new(Office { desk, memory, layers, is_closed: false.into() });
        office.word(Desk::TOKENS).store(0, Release);
        let own = office.clone();
        let thread = thread::Builder::new()
            .name("portfire-misses".into())
            .spawn(move || sparing(SPARED_CORES, || own.work()))
            .ok()?;
        Some(Self { office, thread: Some(thread) })
    }

    /// Leaves it the picks that have no slot. There can be one errand at a time.
    pub fn send(
        &self,
        gpu: &Gpu,
        (layer, experts, mixture): (usize, &Arc<Experts>, &Mixture),
        input: Input,
        routes: &Routes,
        placed: &Placed,
    ) -> Errand {
        let Office { desk, memory, layers, .. } = &*self.office;
        layers[layer].get_or_init(|| Layer {
            experts: experts.clone(),
            width: input.width,
            active: mixture.shape.active,
            activation: mixture.shape.activation,
            biases: mixture.host_biases().cloned(),
        });
        let x = (&input.transformed(gpu, None), input.width);
        // SAFETY: the memory is of that size and kind, and outlives the card's work: see `Store`'s `drop`.
        unsafe { desk.send(gpu, memory.address(), layer, x, routes, placed) }
    }

    /// A failed step may have left an errand that no kernel waits for.
    pub fn await_clear_desk(&self) {
        while self.office.word(Desk::TOKENS).load(Acquire) != 0 {
            thread::yield_now();
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.office.is_closed.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Office {
    fn word(&self, index: usize) -> &AtomicU32 {
        self.memory.word(4 * index)
    }

    fn work(&self) {
        let mut latest = Instant::now();
        while !self.is_closed.load(Relaxed) {
            match (self.word(Desk::TOKENS).load(Acquire), latest.elapsed()) {
                (0, idle) if idle < AWAKE => thread::yield_now(),
                (0, idle) => thread::sleep(LONGEST_NAP.min(idle / NAP_DIVISOR)),
                (tokens, _) => {
                    // The card must not wait for ever, and what is not finite fails its step.
                    let outputs = catch_unwind(AssertUnwindSafe(|| self.outputs(tokens as usize)));
                    let outputs = outputs.unwrap_or_else(|_| vec![f32::NAN; self.desk.values]);
                    // SAFETY: the card keeps off the rows until the desk is clear.
                    unsafe { self.memory.write(4 * self.desk.rows(), bytemuck::cast_slice(&outputs)) };
                    self.word(Desk::TOKENS).store(0, Release);
                    latest = Instant::now();
                }
            }
        }
    }

    fn outputs(&self, tokens: usize) -> Vec<f32> {
        let read = |index: usize| self.word(index).load(Relaxed);
        let layer =
            self.layers[read(Desk::LAYER) as usize].get().expect("a layer is known before its errands");
        let pick = |at: usize| (read(Desk::PICKS + 2 * at), read(Desk::PICKS + 2 * at + 1));
        let picks = super::missed((0..tokens * layer.active).map(pick), layer.active);
        let [mut x, mut outputs] = [(); 2].map(|()| vec![0.0; tokens * layer.width]);
        // SAFETY: as in `work`.
        unsafe { self.memory.read(4 * self.desk.rows(), bytemuck::cast_slice_mut(&mut x)) };
        layer.experts.add_outputs(&x, picks, layer.activation, layer.biases.as_ref(), &mut outputs);
        outputs
    }
}

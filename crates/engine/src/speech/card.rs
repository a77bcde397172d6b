//! The encoder as a graph. Its shapes never change, and its launches would take longer than its kernels.

use burn::tensor::{Bytes, Graph, Tensor, capture};
use cubecl::server::Handle;
use portfire_nn::{Gpu, Rows, StepBuffer, buffer_of};
use portfire_speech::Dimensions;

use super::network::{Encoder, in_slot};
use crate::executor::Parts;
use crate::progress;

pub struct Recorded {
    gpu: Gpu,
    features: Handle,
    slot: StepBuffer,
    graph: Graph<Tensor<2>, Box<dyn FnMut() -> Tensor<2>>>,
}

impl Recorded {
    pub fn new(
        encoder: &Encoder,
        parts: &Parts,
        Dimensions { frames, bands, .. }: Dimensions,
    ) -> Option<Self> {
        let _waiting = progress::begin("compiling kernels");
        let (gpu, device) = (parts.placement.gpu()?.clone(), &parts.placement.device);
        // Made flat, so that Burn does not pad its rows.
        let input = Tensor::<1>::zeros([frames * bands], device).reshape([frames, bands]);
        let (features, slot) =
            (buffer_of(input.clone()), StepBuffer::new(&parts.placement, &gpu, &parts.cache, &in_slot(0)));
        let (encoder, step) = (encoder.clone(), slot.step(Rows::All));
        let work: Box<dyn FnMut() -> Tensor<2>> = Box::new(move || encoder.listen(input.clone(), &step));
        Some(Self { gpu, features, slot, graph: capture(device, work) })
    }

    /// The next call writes over the result.
    pub fn listen(&mut self, slot: usize, features: &[f32]) -> Tensor<2> {
        self.gpu.client.write(&self.features, Bytes::from_elems(features.to_vec()));
        self.slot.write(&in_slot(slot));
        // SAFETY: the graph's closure keeps the weights, both caches and both inputs alive, and this one
        // thread queues every write, replay and read in order.
        unsafe { self.graph.replay() }.clone()
    }
}

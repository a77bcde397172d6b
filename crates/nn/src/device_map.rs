//! A model's blocks over one device or several. A block is the tensors whose names have the same first number,
//! as in `model.layers.7`. Whatever has none lies on the first device.

use std::rc::Rc;

use burn::tensor::{Device, Tensor};

#[cfg(feature = "gpu")]
use crate::Relay;
#[cfg(feature = "gpu")]
use crate::store::Store;
use crate::{ExpertCounts, Link, Offload, Placement, Result, Shard};

#[derive(Clone)]
pub struct Stage {
    pub placement: Placement,
    first_block: Option<usize>,
    #[cfg(feature = "gpu")]
    pub(crate) store: Option<Rc<Store>>,
}

impl Stage {
    /// It has the blocks from `first_block` up to the next stage's.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn new(placement: Placement, first_block: Option<usize>, offload: Option<Offload>) -> Self {
        Self {
            #[cfg(feature = "gpu")]
            store: offload.map(|offload| Rc::new(Store::new(&placement, offload))),
            placement,
            first_block,
        }
    }
}

#[derive(Clone)]
pub struct DeviceMap {
    pub stages: Vec<Stage>,
    /// Whether the residual stream may move on with the blocks. Otherwise it comes back to the first device after
    /// each layer, where the model's own tensors are.
    pub carries: bool,
    /// Where the stages' cards hand over to each other by themselves.
    #[cfg(feature = "gpu")]
    pub relay: Option<Rc<Relay>>,
    /// In a rank of a split by tensors, which has one stage.
    pub shard: Option<Rc<Shard>>,
}

impl DeviceMap {
    pub fn new(stages: Vec<Stage>) -> Self {
        Self {
            stages,
            carries: true,
            #[cfg(feature = "gpu")]
            relay: None,
            shard: None,
        }
    }

    pub fn on(placement: &Placement) -> Self {
        Self::new(vec![Stage::new(placement.clone(), None, None)])
    }

    pub fn link(&self) -> Option<&Rc<Link>> {
        self.shard.as_ref().map(|shard| &shard.link)
    }

    /// What ends its devices' waits for each other, if they have any.
    pub fn alarm(&self) -> Option<&portfire_ranks::Alarm> {
        #[cfg(feature = "gpu")]
        if let Some(relay) = &self.relay {
            return Some(&relay.alarm);
        }
        self.link().map(|link| link.team.alarm())
    }

    /// Replaces every buffer of its own that a step writes.
    pub(crate) fn renew(&self) {
        #[cfg(feature = "gpu")]
        {
            self.stores().for_each(Store::renew);
            self.relay.iter().for_each(|relay| relay.renew());
        }
        self.link().into_iter().for_each(|link| link.renew());
    }

    pub fn is_split(&self) -> bool {
        self.stages.len() > 1
    }

    pub(crate) fn stage_of(&self, block: Option<usize>) -> usize {
        self.stages.iter().rposition(|stage| stage.first_block <= block).unwrap_or(0)
    }

    pub(crate) fn layer_device(&self, block: Option<usize>) -> LayerDevice {
        let device = self.is_split().then(|| self.stages[self.stage_of(block)].placement.device.clone());
        LayerDevice {
            device,
            carries: self.carries,
            #[cfg(feature = "gpu")]
            relay: self.relay.clone(),
        }
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn stores(&self) -> impl Iterator<Item = &Store> {
        self.stages.iter().filter_map(|stage| stage.store.as_deref())
    }

    /// Since the model was loaded. If any experts are offloaded, this waits for the work that is queued.
    pub fn expert_counts(&self) -> Result<ExpertCounts> {
        let counts = ExpertCounts::default();
        #[cfg(feature = "gpu")]
        let counts = self.stores().try_fold(counts, |sum, store| store.counts().map(|own| sum + own))?;
        Ok(counts)
    }

    /// Whether any experts are in host memory.
    pub fn offloads(&self) -> bool {
        #[cfg(feature = "gpu")]
        return self.stores().next().is_some();
        #[cfg(not(feature = "gpu"))]
        false
    }

    /// Whether a step waits for the host to deal with missing experts.
    #[cfg(feature = "gpu")]
    pub fn misses_reach_host(&self) -> bool {
        self.stores().any(Store::reads_back)
    }

    /// Whether the steps from now on must round alike, whichever experts their cards hold. Says whether they had to.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn set_repeatable(&self, is_so: bool) -> bool {
        #[cfg(feature = "gpu")]
        return self.stores().filter(|store| store.set_repeatable(is_so)).count() > 0;
        #[cfg(not(feature = "gpu"))]
        false
    }

    /// Whether the CPU computes some of them.
    pub fn computes_misses(&self) -> bool {
        #[cfg(feature = "gpu")]
        return self.stores().any(Store::uses_cpu);
        #[cfg(not(feature = "gpu"))]
        false
    }
}

/// A layer's device, in a model that has several.
#[derive(Clone)]
pub(crate) struct LayerDevice {
    device: Option<Device>,
    carries: bool,
    #[cfg(feature = "gpu")]
    relay: Option<Rc<Relay>>,
}

impl PartialEq for LayerDevice {
    fn eq(&self, other: &Self) -> bool {
        self.device == other.device
    }
}

impl LayerDevice {
    pub fn receive(&self, x: Tensor<2>) -> Tensor<2> {
        let Some(device) = self.device.as_ref().filter(|&device| *device != x.device()) else { return x };
        #[cfg(feature = "gpu")]
        if let Some(relay) = &self.relay {
            return relay.carry(x, device);
        }
        // Through the host, since Burn's copy between two NVIDIA cards needs NCCL.
        Tensor::from_data(x.into_data(), device)
    }

    /// That of `x`.
    pub fn of(&self, x: &Tensor<2>) -> Self {
        Self { device: self.device.as_ref().map(|_| x.device()), ..self.clone() }
    }

    /// Runs `layer` here, and gives its output where `x` was: the model may go on to combine the two.
    pub fn visit(&self, x: Tensor<2>, layer: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        self.of(&x).receive(layer(self.receive(x)))
    }

    /// For a `layer` whose output takes the place of the residual stream `x`, and so may stay here.
    pub fn carry(&self, x: Tensor<2>, layer: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        if self.carries { layer(self.receive(x)) } else { self.visit(x, layer) }
    }
}

//! A layer's experts, in the form that their device's kernels want.

#[cfg(feature = "gpu")]
use std::rc::Rc;

use burn::tensor::Tensor;
use portfire_core::Result;
#[cfg(feature = "gpu")]
use portfire_kernels::{ExpertPool, Gpu, Placed};
use portfire_layout::{ExpertForm, StoredExpert};

use super::plain;
use crate::placement::Runs;
#[cfg(feature = "gpu")]
use crate::store::Store;
use crate::{ExpertsShape, Placement, Stage};

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum ExpertWeights {
    /// Counted for the memory plan, and not loaded.
    Measured,
    /// By each expert's number, its gate and up projections together, and its down projection.
    Plain(Vec<(usize, [Tensor<2>; 2])>),
    Cpu(portfire_cpu::Experts),
    #[cfg(feature = "gpu")]
    Resident(Gpu, ExpertPool, Placed),
    /// With the layer's number in the store.
    #[cfg(feature = "gpu")]
    Offloaded(Rc<Store>, usize),
}

/// A row for each expert: of its gate and up projections together, and of its down projection.
pub struct ExpertBiases {
    pub on_host: [Vec<f32>; 2],
    pub on_device: [Tensor<1>; 2],
}

/// What a layer may have for each expert, beside its matrices.
#[derive(Default)]
pub struct PerExpert {
    /// Multiply their weights.
    pub factors: Option<Tensor<1>>,
    /// Are added to their sigmoids, for the choice alone.
    pub preferences: Option<Tensor<1>>,
    pub biases: Option<ExpertBiases>,
}

/// One call of a layer.
pub struct Mixture<'a> {
    pub weights: &'a ExpertWeights,
    pub shape: &'a ExpertsShape,
    pub each: &'a PerExpert,
    /// Whether each sequence has one new token, so that the step may be recorded.
    pub is_decode: bool,
}

impl Mixture<'_> {
    pub fn host_biases(&self) -> Option<&[Vec<f32>; 2]> {
        self.each.biases.as_ref().map(|biases| &biases.on_host)
    }

    #[cfg(feature = "gpu")]
    pub fn card_biases(&self) -> Option<[cubecl::server::Handle; 2]> {
        let buffer = |biases| crate::buffer::contiguous(&crate::buffer::primitive(biases));
        self.each.biases.as_ref().map(|biases| biases.on_device.clone().map(buffer))
    }
}

impl ExpertWeights {
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn most(placement: &Placement, form: ExpertForm) -> usize {
        match &placement.runs {
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) => ExpertPool::max_slots(gpu, form),
            _ => usize::MAX,
        }
    }

    /// `sum` with the outputs that the CPU was still working on when [`mix`](super::mix) returned.
    pub fn collect(&self, sum: Tensor<2>) -> Tensor<2> {
        match self {
            #[cfg(feature = "gpu")]
            Self::Offloaded(store, layer) => store.collect(*layer, sum),
            _ => sum,
        }
    }

    /// `experts` are those from number `first` on, of the layer's `count`.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn load(
        stage: &Stage,
        form: ExpertForm,
        experts: &[StoredExpert],
        [first, count]: [usize; 2],
    ) -> Result<Self> {
        let placement = &stage.placement;
        Ok(match &placement.runs {
            Runs::Plain => {
                let load = |(number, stored): (usize, &StoredExpert)| {
                    let read = |index: usize| stored[index]()?.into_type(form.dtypes[index]);
                    let stack = |tensors: &[_]| plain::stack(tensors, &placement.device);
                    Ok((number, [stack(&[read(0)?, read(1)?]), stack(&[read(2)?])]))
                };
                Self::Plain((first..).zip(experts).map(load).collect::<Result<_>>()?)
            }
            Runs::Cpu => Self::Cpu(
                portfire_cpu::Experts::load(experts, form.dtypes, form.width, form.inner)?
                    .numbered_from(first),
            ),
            #[cfg(feature = "gpu")]
            Runs::Gpu(_) if let Some(store) = &stage.store => {
                Self::Offloaded(store.clone(), store.add_layer(experts)?)
            }
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) => {
                let pool = placement.resident(|| ExpertPool::new(gpu, form, experts.len()));
                pool.upload(experts, 0)?;
                Self::Resident(gpu.clone(), pool, Placed::in_order(gpu, count, first..first + experts.len()))
            }
        })
    }
}

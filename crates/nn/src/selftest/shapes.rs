//! The kernels that a card does not run by default: its other candidate shapes, and those of a smaller card.

use portfire_formats::DType::{Q4K, Q6K};
use portfire_kernels::{Gpu, HotKernel, Limits, Shape};

use super::input::Fusion::{Bare, NormAndBias};
use super::{Case, attention, matmuls};
use crate::Placement;

impl Case {
    fn on(&self, name: String, change: impl Fn(Gpu) -> Gpu + 'static) -> Self {
        let run = self.run.clone();
        Self::new(name, self.tolerance, move |placement| run(&placement.map_gpu(&change)))
    }
}

/// Those of `cases` for which a GeForce has other kernels, on those.
pub(super) fn held_back(gpu: &Gpu, cases: &[Case]) -> Vec<Case> {
    let held = |case: &Case| case.on(format!("{}, held back", case.name), |gpu| gpu.held_to(Limits::GeForce));
    cases.iter().filter(|case| case.is_tiled && gpu.exceeds_geforce()).map(held).collect()
}

pub(super) fn cases(placement: &Placement) -> Vec<Case> {
    let candidates = |kernel| placement.gpu().into_iter().flat_map(move |gpu| gpu.candidates(kernel));
    let numbered = |kernel| (1..).zip(candidates(kernel));
    let labelled = |(number, shape): (usize, Shape)| {
        let label = move |case: Case| Case { name: format!("shape {number} of the {}", case.name), ..case };
        cases_of(placement, shape).into_iter().map(label)
    };
    HotKernel::ALL.into_iter().flat_map(numbered).flat_map(labelled).collect()
}

/// At the widths of Llama 3 8B, with the block types of its q4_k_m file.
pub fn cases_of(placement: &Placement, shape: Shape) -> Vec<Case> {
    let product = |dtype, rows, columns, tokens, fusion| {
        matmuls::case(placement, &[(dtype, rows)], columns, tokens, fusion)
    };
    let cases = match shape.kernel() {
        HotKernel::Decode => vec![product(Q4K, 70, 4096, 1, NormAndBias), product(Q6K, 37, 14_336, 1, Bare)],
        HotKernel::SmallBatch => vec![product(Q4K, 70, 4096, 7, NormAndBias)],
        HotKernel::Prefill => vec![product(Q4K, 141, 4096, 150, NormAndBias)],
        HotKernel::PrefillAttention => vec![attention::case((8, 2, 128, attention::SHORT, &[]))],
        HotKernel::DecodeAttention => vec![attention::case((2, 1, 32, attention::LONG, &[]))],
    };
    let name = |case: &Case| format!("{}: {} ({shape})", shape.kernel(), case.name);
    cases.iter().map(|case| case.on(name(case), move |gpu| gpu.with_shape(shape))).collect()
}

//! State of a fixed size, over several steps of two sequences.

use std::rc::Rc;

use portfire_sched::{Batch, Slots, Span};

use super::{Case, error, noise, tensor, widen};
use crate::cache::SlotShape;
use crate::{Cache, Capacity, DeviceMap, Kernels, Placement, Rows, StateShapes, ops};

const CHANNELS: usize = 139;
const STEPS: [[usize; 2]; 5] = [[1, 1], [9, 2], [1, 1], [1, 4], [1, 1]];

pub fn cases() -> Vec<Case> {
    let fused = |taps| {
        let run = move |placement: &Placement| worst_step(placement, taps, placement.kernels());
        Case::new(format!("causal convolution, {taps} taps"), 1e-5, run)
    };
    let scan = |placement: &Placement| worst_step(placement, 3, Kernels::Plain);
    vec![fused(2), fused(4), Case::new("causal convolution, as a scan".into(), 1e-5, scan)]
}

/// With one layer of slots, for two sequences.
pub(super) fn cache(placement: &Placement, width: usize) -> Rc<Cache> {
    let capacity = Capacity { sequences: 2, context: 64, step_tokens: 64, ..Capacity::default() };
    let slots = vec![SlotShape { width, block: None, is_scanned: false }];
    Rc::new(Cache::new(DeviceMap::on(placement), &StateShapes { slots, ..StateShapes::default() }, capacity))
}

/// Their step number `index`, with so many tokens of each.
pub(super) fn batch(index: u32, counts: [usize; 2]) -> Batch {
    let span = |(sequence, count): (u32, usize)| {
        let slot = |step: u32| 2 * (step % 3) + sequence;
        let slots = Some(Slots { from: index.checked_sub(1).map(slot), to: slot(index) });
        Span { slots, ..Span::alone(0, &vec![0; count]) }
    };
    Batch { spans: (0..).zip(counts).map(span).collect() }
}

fn worst_step(placement: &Placement, taps: usize, kernels: Kernels) -> f64 {
    let (cache, weights) = (cache(placement, (taps - 1) * CHANNELS), noise((taps + 1) * CHANNELS, 9));
    let mut histories = [0; 2].map(|_| vec![0.0; (taps - 1) * CHANNELS]);
    let mut worst = 0f64;
    for (index, counts) in (0u32..).zip(STEPS) {
        let x = noise((counts[0] + counts[1]) * CHANNELS, index.into());
        let (mut rows, batch, mut want) = (x.chunks(CHANNELS), batch(index, counts), Vec::new());
        for (history, count) in histories.iter_mut().zip(counts) {
            for row in rows.by_ref().take(count) {
                history.extend(widen(row));
                let inputs = [&history[history.len() - taps * CHANNELS..], &[1.0; CHANNELS]].concat();
                let term = |at: usize| inputs[at] * f64::from(weights[at]);
                want.extend(
                    (0..CHANNELS).map(|first| (first..inputs.len()).step_by(CHANNELS).map(term).sum::<f64>()),
                );
            }
        }
        let (x, step) = (tensor(&x, [batch.rows(), CHANNELS], placement), cache.inputs(&batch, Rows::All).1);
        let weights = tensor(&weights, [taps + 1, CHANNELS], placement);
        worst = worst.max(error(ops::convolve(x, &weights, 0, &step, kernels), &want));
    }
    worst
}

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

fn worst_step(placement: &Placement, taps: usize, kernels: Kernels) -> f64 {
    let shape = SlotShape { width: (taps - 1) * CHANNELS, block: None, is_scanned: false };
    let capacity = Capacity { sequences: 2, context: 32, step_tokens: 32, ..Capacity::default() };
    let shapes = StateShapes { slots: vec![shape], ..StateShapes::default() };
    let (cache, weights) =
        (Rc::new(Cache::new(DeviceMap::on(placement), &shapes, capacity)), noise((taps + 1) * CHANNELS, 9));
    let mut histories = [0; 2].map(|_| vec![0.0; (taps - 1) * CHANNELS]);
    let mut worst = 0f64;
    for (index, counts) in (0u32..).zip(STEPS) {
        let x = noise((counts[0] + counts[1]) * CHANNELS, index.into());
        let (mut rows, mut batch, mut want) = (x.chunks(CHANNELS), Batch::default(), Vec::new());
        for ((sequence, history), count) in (0..).zip(&mut histories).zip(counts) {
            for row in rows.by_ref().take(count) {
                history.extend(widen(row));
                let inputs = [&history[history.len() - taps * CHANNELS..], &[1.0; CHANNELS]].concat();
                let term = |at: usize| inputs[at] * f64::from(weights[at]);
                want.extend(
                    (0..CHANNELS).map(|first| (first..inputs.len()).step_by(CHANNELS).map(term).sum::<f64>()),
                );
            }
            let slot = |step: u32| 2 * (step % 3) + sequence;
            let slots = Some(Slots { from: index.checked_sub(1).map(slot), to: slot(index) });
            batch.spans.push(Span { slots, ..Span::alone(0, &vec![0; count]) });
        }
        let (x, step) = (tensor(&x, [batch.rows(), CHANNELS], placement), cache.inputs(&batch, Rows::All).1);
        let weights = tensor(&weights, [taps + 1, CHANNELS], placement);
        worst = worst.max(error(ops::convolve(x, &weights, 0, &step, kernels), &want));
    }
    worst
}

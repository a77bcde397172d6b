//! The best tokens of each row of logits, so that a beam search need not read the rows back.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_core::Shortlist;

use crate::gpu::{Gpu, cubes, slice, units};
use crate::team::{Fold, across_cube};

const UNITS: usize = 256;
const NOTHING: f32 = -3e38;

/// Shortlists on the card.
pub struct Shortlists {
    /// The logits that were set apart; and for each row its log-sum, and then each token with its logit.
    pub buffers: [Handle; 2],
    count: usize,
    /// How many each row has set apart.
    apart: Vec<usize>,
}

/// `logits` has a row for each list of tokens to set `apart`, and is spoilt. No list has a token twice. Each of the
/// `count` best takes a pass over the row.
pub fn shortlists(
    gpu: &Gpu,
    logits: &Handle,
    vocabulary: usize,
    apart: &[Vec<u32>],
    count: usize,
) -> Shortlists {
    assert!(vocabulary <= 1 << 24, "token ids must be exact as f32");
    assert!(apart.iter().flatten().all(|&token| (token as usize) < vocabulary), "a token is outside its row");
    let (client, rows, all) = (&gpu.client, apart.len(), || slice::<f32>(logits, apart.len() * vocabulary));
    let place = |(row, tokens): (usize, &Vec<u32>)| {
        Vec::from_iter(tokens.iter().map(|token| (row * vocabulary) as u32 + token))
    };
    let places = Vec::from_iter(apart.iter().enumerate().flat_map(place));
    let buffers = [places.len().max(1), rows * (2 * count + 1)].map(|length| gpu.floats(length));
    if let length @ 1.. = places.len() {
        let on_card = client.create_from_slice(bytemuck::cast_slice(&places));
        let (places, out) = (slice::<u32>(&on_card, length), slice::<f32>(&buffers[0], length));
        let grid = cubes(length.div_ceil(UNITS), 1, 1);
        // SAFETY: each place lies within the logits, and units past the last do nothing.
        unsafe { set_apart::launch_unchecked(client, grid, units(UNITS), all(), places, out, length as u32) };
    }
    let (grid, out) = (cubes(rows, 1, 1), slice::<f32>(&buffers[1], rows * (2 * count + 1)));
    // SAFETY: there is a cube for each row, which reads that row alone and writes `2 * count + 1` values.
    unsafe {
        best_tokens::launch_unchecked(
            client,
            grid,
            units(UNITS),
            all(),
            out,
            vocabulary as u32,
            count as u32,
            gpu.target.team,
        )
    };
    Shortlists { buffers, count, apart: apart.iter().map(Vec::len).collect() }
}

impl Shortlists {
    /// From the contents of the two buffers.
    pub fn parse(&self, [mut set_apart, best]: [&[f32]; 2]) -> Vec<Shortlist> {
        let row = |(&tokens, values): (&usize, &[f32])| Shortlist {
            apart: set_apart.split_off(..tokens).unwrap_or_default().into(),
            best: values[1..].as_chunks().0
                [..values[2..].iter().step_by(2).take_while(|&&logit| logit > NOTHING).count()]
                .iter()
                .map(|&[token, logit]| (token as u32, logit))
                .collect(),
            log_sum: values[0],
        };
        self.apart.iter().zip(best.chunks(2 * self.count + 1)).map(row).collect()
    }
}

#[cube(launch_unchecked)]
fn set_apart(logits: &mut [f32], places: &[u32], out: &mut [f32], count: u32) {
    if ABSOLUTE_POS_X < count {
        let place = places[ABSOLUTE_POS_X as usize] as usize;
        out[ABSOLUTE_POS_X as usize] = logits[place];
        logits[place] = NOTHING;
    }
}

#[cube(launch_unchecked)]
fn best_tokens(logits: &[f32], out: &mut [f32], vocabulary: u32, count: u32, #[comptime] team: usize) {
    let (row, own) = ((CUBE_POS_X * vocabulary) as usize, (CUBE_POS_X * (2 * count + 1)) as usize);
    // Each round takes the best of those that rank after the round before's.
    let mut ceiling = f32::new(-NOTHING);
    let mut taken = 0u32;
    let mut peak = f32::new(NOTHING);
    for round in 0..count {
        let mut best = f32::new(NOTHING);
        let mut token = 0u32;
        for at in range_stepped(UNIT_POS, vocabulary, UNITS as u32) {
            let logit = logits[row + at as usize];
            let is_better = (logit > best) & ((logit < ceiling) | ((logit == ceiling) & (at > taken)));
            token = select(is_better, at, token);
            best = select(is_better, logit, best);
        }
        ceiling = across_cube(best, UNITS, team, Fold::Max);
        let lowest =
            -across_cube(select(best == ceiling, -f32::cast_from(token), NOTHING), UNITS, team, Fold::Max);
        taken = u32::cast_from(lowest);
        peak = peak.max(ceiling);
        if UNIT_POS == 0 {
            out[own + 2 * round as usize + 1] = lowest;
            out[own + 2 * round as usize + 2] = ceiling;
        }
    }
    let mut sum = 0.0f32;
    for at in range_stepped(UNIT_POS, vocabulary, UNITS as u32) {
        sum += (logits[row + at as usize] - peak).exp();
    }
    let total = across_cube(sum, UNITS, team, Fold::Sum);
    if UNIT_POS == 0 {
        out[own] = peak + total.ln();
    }
}

//! The best tokens of each row of logits, so that a beam search need not read the rows back.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_core::Shortlist;

use crate::gpu::{Gpu, cubes, slice, units};
use crate::team::{Fold, across_cube};

const UNITS: usize = 256;
/// Logits that a unit has in flight.
const BURST: usize = 16;
const NOTHING: f32 = -3e38;

/// Shortlists on the card.
pub struct Shortlists {
    /// The logits that were set apart; and for each row its log-sum, and then each token with its logit.
    pub buffers: [Handle; 2],
    count: usize,
    /// How many each row has set apart.
    apart: Vec<usize>,
}

/// `logits` has a row for each list of tokens to set `apart`, and is spoilt. No list has a token twice.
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

/// Each unit keeps the best of its own column of the row. When that is taken, the whole cube finds the column's next.
#[cube(launch_unchecked)]
fn best_tokens(logits: &[f32], out: &mut [f32], vocabulary: u32, count: u32, #[comptime] team: usize) {
    let (first, own) = ((CUBE_POS_X * vocabulary) as usize, (CUBE_POS_X * (2 * count + 1)) as usize);
    let row = &logits[first..first + vocabulary as usize];
    let top = Entry { logit: f32::new(-NOTHING), token: 0u32 };
    let column = best_after(row, UNIT_POS, vocabulary, UNITS as u32, &top);
    let mut logit = column.logit;
    let mut token = column.token;
    let mut peak = f32::new(NOTHING);
    for round in 0..count {
        let taken = best_of_cube(&Entry { logit, token }, team);
        peak = peak.max(taken.logit);
        if UNIT_POS == 0 {
            out[own + 2 * round as usize + 1] = f32::cast_from(taken.token);
            out[own + 2 * round as usize + 2] = taken.logit;
        }
        let (unit, step) = (taken.token % UNITS as u32, comptime!((UNITS * UNITS) as u32));
        let next =
            best_of_cube(&best_after(row, unit + UNIT_POS * UNITS as u32, vocabulary, step, &taken), team);
        logit = select(UNIT_POS == unit, next.logit, logit);
        token = select(UNIT_POS == unit, next.token, token);
    }
    let mut sum = 0.0f32;
    for start in range_stepped(UNIT_POS, vocabulary, comptime!((BURST * UNITS) as u32)) {
        #[unroll]
        for i in 0..BURST {
            sum += (logit_at(row, start + comptime!((i * UNITS) as u32), vocabulary) - peak).exp();
        }
    }
    let total = across_cube(sum, UNITS, team, Fold::Sum);
    if UNIT_POS == 0 {
        out[own] = peak + total.ln();
    }
}

/// Among equal logits, the lower token ranks first.
#[derive(CubeType)]
struct Entry {
    logit: f32,
    token: u32,
}

#[cube]
fn logit_at(row: &[f32], token: u32, vocabulary: u32) -> f32 {
    select(token < vocabulary, row[token.min(vocabulary - 1) as usize], NOTHING)
}

/// The best of the tokens from `first` on, `step` apart, that rank after `last`.
#[cube]
fn best_after(row: &[f32], first: u32, vocabulary: u32, step: u32, last: &Entry) -> Entry {
    let mut best = f32::new(NOTHING);
    let mut token = 0u32;
    for start in range_stepped(first, vocabulary, BURST as u32 * step) {
        #[unroll]
        for i in 0..BURST {
            let at = start + i as u32 * step;
            let logit = logit_at(row, at, vocabulary);
            let is_better =
                (logit > best) & ((logit < last.logit) | ((logit == last.logit) & (at > last.token)));
            token = select(is_better, at, token);
            best = select(is_better, logit, best);
        }
    }
    Entry { logit: best, token }
}

#[cube]
fn best_of_cube(own: &Entry, #[comptime] team: usize) -> Entry {
    let logit = across_cube(own.logit, UNITS, team, Fold::Max);
    let lowest =
        -across_cube(select(own.logit == logit, -f32::cast_from(own.token), NOTHING), UNITS, team, Fold::Max);
    Entry { logit, token: u32::cast_from(lowest) }
}

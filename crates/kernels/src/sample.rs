//! Choosing the next token on the card, and feeding it to the next step.
//!
//! A sample is the largest of `logit / temperature + Gumbel noise` among the tokens that top-k, top-p and
//! min-p leave. That needs no sort: top-k is a bisection on the logit, and top-p rejects samples until
//! one lies inside the nucleus. The noise is a hash of the token and a key, as in `portfire-sched`.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_cube};
use crate::vendor::follow_previous;

/// In place of a token, where the logits hold a NaN or +∞.
pub const NON_FINITE: u32 = u32::MAX;
/// Words for each row: temperature, top-k, top-p, min-p and the noise's key.
const SETTINGS: usize = 5;
/// Loads that a unit has in flight.
const BATCH: usize = 8;
/// Noise spans less than this, so a token that many temperatures under the best is never sampled.
const REACH: f32 = 24.0;
const NOTHING: f32 = -3e38;

/// Writes a token to `out` for each of `rows` rows of `logits`.
pub fn sample(gpu: &Gpu, logits: &Handle, rows: usize, vocabulary: usize, settings: &Handle, out: &Handle) {
    assert!(vocabulary <= 1 << 24, "token ids must be exact as f32");
    let config = SamplerConfig {
        vocabulary,
        units: gpu.most_units().min(vocabulary.next_power_of_two().max(64)),
        team: gpu.target.team,
    };
    let (logits, settings) =
        (slice::<f32>(logits, rows * vocabulary), slice::<u32>(settings, rows * SETTINGS));
    let (grid, cube) = (cubes(rows, 1, 1), units(config.units));
    // SAFETY: there is a cube for each row, and reads are clamped to it.
    unsafe {
        launch!(gpu, sample_token, grid, cube, logits, settings, slice::<u32>(out, rows), config, gpu.target)
    };
}

/// The step's `tokens` ids, where `-1 - i` stands for `sampled[i]`: a token that the host has yet to see.
pub fn feed(gpu: &Gpu, ids: &Handle, tokens: usize, sampled: &Handle, rows: usize) -> Handle {
    const UNITS: usize = 64;
    let out = gpu.floats(tokens);
    let (ids, sampled, fed) =
        (slice::<i32>(ids, tokens), slice::<i32>(sampled, rows), slice::<i32>(&out, tokens));
    let (grid, cube) = (cubes(tokens.div_ceil(UNITS), 1, 1), units(UNITS));
    // SAFETY: both indices are bounded by the counts passed beside them.
    unsafe {
        feed_tokens::launch_unchecked(&gpu.client, grid, cube, ids, sampled, fed, tokens as u32, rows as u32)
    };
    out
}

#[cube(launch_unchecked)]
fn feed_tokens(ids: &[i32], sampled: &[i32], out: &mut [i32], tokens: u32, rows: u32) {
    if ABSOLUTE_POS_X < tokens {
        let id = ids[ABSOLUTE_POS_X as usize];
        let earlier = sampled[((-1i32 - id).max(0i32) as u32).min(rows - 1) as usize];
        out[ABSOLUTE_POS_X as usize] = select(id < 0, earlier.max(0), id);
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct SamplerConfig {
    vocabulary: usize,
    units: usize,
    team: usize,
}

impl SamplerConfig {
    fn passes(self) -> usize {
        self.vocabulary.div_ceil(self.units * BATCH)
    }
}

#[cube]
fn token_at(pass: usize, #[comptime] i: usize, #[comptime] config: SamplerConfig) -> usize {
    (pass * BATCH + i) * config.units + UNIT_POS as usize
}

/// This unit's logits of one pass over the row.
#[cube]
fn load(logits: &[f32], pass: usize, #[comptime] config: SamplerConfig) -> Array<f32> {
    let mut values = Array::<f32>::new(BATCH);
    #[unroll]
    for i in 0..BATCH {
        let token = token_at(pass, i, config);
        let logit = logits[CUBE_POS_X as usize * config.vocabulary + token.min(config.vocabulary - 1)];
        values[i] = select(token < config.vocabulary, logit, NOTHING);
    }
    values
}

#[cube]
fn over_row(value: f32, #[comptime] how: Fold, #[comptime] config: SamplerConfig) -> f32 {
    across_cube(value, comptime!(config.units), comptime!(config.team), how)
}

/// The row's best score, and the lowest token that has it.
#[cube]
fn winner(score: f32, token: usize, #[comptime] config: SamplerConfig) -> (f32, u32) {
    let best = over_row(score, Fold::Max, config);
    let negated = over_row(select(score == best, -f32::cast_from(token), NOTHING), Fold::Max, config);
    (best, u32::cast_from(-negated))
}

/// The largest logit and its token. A NaN counts as +∞.
#[cube]
fn largest(logits: &[f32], #[comptime] config: SamplerConfig) -> (f32, u32) {
    let mut best = f32::new(NOTHING);
    let mut token = 0usize;
    for pass in 0..comptime!(config.passes()) {
        let values = load(logits, pass, config);
        #[unroll]
        for i in 0..BATCH {
            // By its bits, since a Vulkan compiler may assume that floats are finite.
            let bits = u32::reinterpret(values[i]);
            let is_wild = (bits & 0x7fff_ffffu32) > 0x7f80_0000u32 || bits == 0x7f80_0000u32;
            let value = select(is_wild, -NOTHING, values[i]);
            token = select(value > best, token_at(pass, i, config), token);
            best = best.max(value);
        }
    }
    winner(best, token, config)
}

/// The sum of `exp((logit - top) * sharpness)` over logits from `floor` up, or above it if `strictly`.
#[cube]
fn mass(
    logits: &[f32],
    floor: f32,
    #[comptime] strictly: bool,
    top: f32,
    sharpness: f32,
    #[comptime] config: SamplerConfig,
) -> f32 {
    let mut sum = 0.0f32;
    for pass in 0..comptime!(config.passes()) {
        let values = load(logits, pass, config);
        #[unroll]
        for i in 0..BATCH {
            let counts = if strictly { values[i] > floor } else { values[i] >= floor };
            if counts {
                sum += ((values[i] - top) * sharpness).exp();
            }
        }
    }
    over_row(sum, Fold::Sum, config)
}

/// The highest floor, from `low` up, that leaves at least `k` tokens.
#[cube]
fn top_k_floor(logits: &[f32], k: f32, low: f32, top: f32, #[comptime] config: SamplerConfig) -> f32 {
    let mut low = low;
    let mut high = top + top.abs() * 1e-6 + 1e-6;
    for _ in 0..48u32 {
        let middle = 0.5 * (low + high);
        let count = mass(logits, middle, false, top, 0.0, config);
        let is_done = count == k || middle <= low || middle >= high;
        low = select(count >= k, middle, low);
        high = select(count >= k, high, middle);
        if is_done {
            break;
        }
    }
    low
}

#[cube]
fn gumbel(key: u32, token: usize) -> f32 {
    let x = key ^ (token as u32 * 0x9e37_79b9u32);
    let x = (x ^ (x >> 16u32)) * 0x7feb_352du32;
    let x = (x ^ (x >> 15u32)) * 0x846c_a68bu32 + key;
    let x = (x ^ (x >> 16u32)) * 0x7feb_352du32;
    // -ln(1 - u), by its series where a card's logarithm is too coarse: that is the winners' end.
    let u = (f32::cast_from((x ^ (x >> 15u32)) >> 9u32) + 0.5) * comptime!(1.0f32 / 8_388_608.0);
    -select(u < 0.01, u * (1.0 + u * (0.5 + u * 0.333_333_34)), -(1.0 - u).ln()).ln()
}

/// The best noisy score among logits from `floor` up and above `rejected`.
#[cube]
fn gumbel_max(
    logits: &[f32],
    floor: f32,
    rejected: f32,
    top: f32,
    sharpness: f32,
    key: u32,
    #[comptime] config: SamplerConfig,
) -> u32 {
    let mut best = f32::new(NOTHING);
    let mut token = 0usize;
    for pass in 0..comptime!(config.passes()) {
        let values = load(logits, pass, config);
        #[unroll]
        for i in 0..BATCH {
            if values[i] >= floor && values[i] > rejected {
                let score = (values[i] - top) * sharpness + gumbel(key, token_at(pass, i, config));
                token = select(score > best, token_at(pass, i, config), token);
                best = best.max(score);
            }
        }
    }
    let (_, token) = winner(best, token, config);
    token
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn sample_token(
    logits: &[f32],
    rules: &[u32],
    out: &mut [u32],
    #[comptime] config: SamplerConfig,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let row = CUBE_POS_X as usize;
    let (temperature, top_k) = (f32::reinterpret(rules[SETTINGS * row]), rules[SETTINGS * row + 1]);
    let (top_p, min_p) =
        (f32::reinterpret(rules[SETTINGS * row + 2]), f32::reinterpret(rules[SETTINGS * row + 3]));
    let key = rules[SETTINGS * row + 4];

    let (top, best) = largest(logits, config);
    let mut token = best;
    if top.abs() >= -NOTHING {
        token = NON_FINITE;
    } else if temperature > 0.0 {
        let sharpness = 1.0 / temperature;
        let mut floor = top - REACH * temperature;
        if top_k > 0 {
            floor = top_k_floor(logits, f32::cast_from(top_k), floor, top, config);
        }
        let mut nucleus = 0.0f32;
        if top_p < 1.0 {
            nucleus = top_p * mass(logits, floor, false, top, sharpness, config);
        }
        if min_p > 0.0 {
            floor = floor.max(top + temperature * min_p.ln()).min(top);
        }
        let mut rejected = f32::new(NOTHING);
        loop {
            token = gumbel_max(logits, floor, rejected, top, sharpness, key, config);
            rejected = logits[row * config.vocabulary + token as usize];
            if top_p >= 1.0 || rejected == top {
                break;
            }
            if mass(logits, rejected, true, top, sharpness, config) < nucleus {
                break;
            }
        }
    }
    if UNIT_POS == 0 {
        out[row] = token;
    }
}

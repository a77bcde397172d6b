//! Attention for one new token a sequence.
//!
//! A cube takes one key-value head, its group of queries, and one split of the keys. A team takes some of those keys in
//! one strip of the head's dimensions, so that no lane has much to do in a row. Each runs an online softmax of its own.
//! The new token is rotated, stored and attended to here too, so a layer's attention is this one kernel.

mod config;
mod merge;
mod newest;
mod products;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::bias::biased;
use super::fresh::{Fresh, FreshLaunch};
use super::pages::{Reader, Side};
use super::{Batch, Cache, HIDDEN, LOWEST, PAGE, Span, capped, first_visible};
use crate::chunk::Floats;
use crate::gpu::{cubes, launch, units};
use crate::team::{Fold, across_team};
use crate::tile::LANES;
use crate::vendor::{await_previous, exp2, release_next};
use config::DecodeConfig;
use merge::{Merger, Part, Splitting, merged, merger};
use products::{Chunks, first_dim};

const MAX_SPLITS: usize = 64;

pub fn launch(cache: &Cache, fresh: FreshLaunch, batch: &Batch, out: &Handle) {
    let (gpu, spans) = (&cache.gpu, batch.shape.spans);
    let config = DecodeConfig::new(cache, spans);
    let groups = cache.heads.query / config.queries;
    let splits =
        gpu.splits(spans * groups * config.units() / LANES, gpu.tuning.attention_planes).min(MAX_SPLITS);

    let (grid, cube) = (cubes(groups, splits, spans), units(config.units()));
    let [keys, values] = [cache.keys.reader(), cache.values.reader()];
    let (table, merger, window) =
        (batch.argument(), merger(cache, batch, [spans * groups, splits], out), cache.window);
    let bias = cache.bias_argument().into();
    // SAFETY: `Batch` vouches for its rows and pages, and keys past the last are clamped. The cache is
    // passed twice, but the one slot that is written is hidden from every read.
    unsafe {
        launch!(
            gpu,
            decode_attention,
            grid,
            cube,
            fresh,
            keys,
            values,
            table,
            bias,
            merger,
            window,
            1,
            config
        )
    };
}

/// A team's softmax so far, for each query: the largest score, this lane's share of the weights' sum,
/// and its dimensions of the weighted values.
#[derive(CubeType)]
struct Running {
    maxima: Array<f32>,
    totals: Array<f32>,
    sums: Array<f32>,
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn decode_attention(
    fresh: &mut Fresh,
    keys: &Reader,
    values: &Reader,
    table: &[u32],
    bias: &ComptimeOption<Box<[f32]>>,
    merger: &mut Merger,
    window: u32,
    one: u32,
    #[comptime] config: DecodeConfig,
) {
    let (heads, queries, dim) = comptime!((config.heads, config.queries, config.heads.padded_dim()));
    // The queries, then the new key and the new value.
    let mut newest = Shared::<[f32]>::new_aligned_slice(comptime!((queries + 2) * dim), 16usize);

    let (pattern, target) = comptime!((config.pattern, config.target));
    release_next(target);
    let span = Span::read(table, CUBE_POS_Z);
    let cached = span.cached(pattern);
    let splitting = Splitting::new(cached, window, CUBE_COUNT_Y, config.keys);
    if span.tokens != 1 || CUBE_POS_Y as usize >= splitting.live {
        // The next kernel counts on this one's having waited.
        if CUBE_POS_X + CUBE_POS_Y + CUBE_POS_Z == 0 {
            await_previous(target);
        }
        terminate!();
    }
    let first_query = CUBE_POS_X as usize * queries;
    let (head, pairs) =
        (first_query / comptime!(heads.group()), newest::own_pairs(&*fresh, table, &span, config));
    let first_step = splitting.first_step + CUBE_POS_Y as usize * splitting.steps;
    let mut page = own_page(table, &span, first_step, head, config);
    let (lines, sharers) = comptime!((heads.page_chunks() / 8, PAGE * config.strips()));
    #[unroll]
    for i in 0..comptime!(lines.div_ceil(sharers)) {
        let line = i * sharers + UNIT_POS as usize / config.keys * PAGE + UNIT_POS as usize % PAGE;
        keys.prefetch(page + 8 * line.min(lines - 1), target);
        values.prefetch(page + 8 * line.min(lines - 1), target);
    }
    pairs.index(0usize).compute_now(target);
    await_previous(target);

    let mut own_keys = Chunks::new(Side::Keys, config);
    let mut own_values = Chunks::new(Side::Values, config);
    own_keys.read_ahead(keys, page);
    #[unroll]
    for round in 0..pairs.len() {
        newest::prepare(fresh, &mut newest, table, &span, pairs.index(round), config);
    }
    own_values.read_ahead(values, page);
    sync_cube();

    let mut running = start_from_newest(&newest, bias, config);
    let end_step = (first_step + splitting.steps).min(splitting.end_step);
    for step in first_step..end_step {
        let (key, next_page) = (
            step * config.keys + UNIT_POS as usize % config.keys,
            own_page(table, &span, step + 1, head, config),
        );
        let mut scores = own_keys.scores(keys, page, &newest, one);
        if step + 1 < end_step {
            own_keys.read_ahead(keys, next_page);
        }
        add_strips(&mut scores, config);
        let is_visible = key < cached && key >= first_visible(cached, window);
        let weights = weigh(&mut running, &scores, bias, cached, key, is_visible, config);
        own_values.add_to(&mut running.sums, values, page, &weights, one);
        if step + 1 < end_step {
            own_values.read_ahead(values, next_page);
        }
        page = next_page;
    }
    merge_teams(&running, merger, span.first_row, splitting.live, config);
    if splitting.live > 1 {
        if merger.is_last(splitting.live) {
            for at in
                range_stepped(UNIT_POS as usize, comptime!(queries * dim / 4), comptime!(config.units()))
            {
                let (query, quad) = (first_query + at / comptime!(dim / 4), at % comptime!(dim / 4));
                let part = merger.of_splits(query, quad, splitting.live);
                merger.finish(span.first_row, query, quad, &part);
            }
        }
    }
}

/// The first chunk of the page that has this unit's key in a step.
#[cube]
fn own_page(table: &[u32], span: &Span, step: usize, head: usize, #[comptime] config: DecodeConfig) -> usize {
    let key =
        (step * config.keys + UNIT_POS as usize % config.keys).min(span.last_key(comptime!(config.pattern)));
    span.page_start(table, key / PAGE, head, comptime!(config.heads), comptime!(config.pattern))
}

/// The score of the cube's query number `q`, with any soft cap and position bias.
#[cube]
fn adjusted(
    score: f32,
    bias: &ComptimeOption<Box<[f32]>>,
    q: usize,
    position: usize,
    key: usize,
    #[comptime] config: DecodeConfig,
) -> f32 {
    let (head, pattern) = (CUBE_POS_X as usize * config.queries + q, comptime!(config.pattern));
    biased(capped(score, pattern, comptime!(config.target.isa)), bias, head, position, key, pattern)
}

/// The first team of the first split starts from the new token, if it has a key; the others from nothing.
#[cube]
fn start_from_newest(
    newest: &[f32],
    bias: &ComptimeOption<Box<[f32]>>,
    #[comptime] config: DecodeConfig,
) -> Running {
    let (queries, dim, team, lane_dims) =
        comptime!((config.queries, config.heads.padded_dim(), config.target.team, config.lane_dims()));
    let lane = UNIT_POS as usize % team;
    let is_first = CUBE_POS_Y == 0
        && (UNIT_POS as usize % config.keys) < comptime!(if config.pattern.is_cross { 0 } else { team });
    let mut running = Running {
        maxima: Array::new(queries),
        totals: Array::new(queries),
        sums: Array::new(comptime!(queries * lane_dims)),
    };
    #[unroll]
    for q in 0..queries {
        let mut score = 0.0f32;
        #[unroll]
        for i in 0..comptime!(if config.pattern.is_cross { 0 } else { dim / team }) {
            score += newest[q * dim + lane + i * team] * newest[queries * dim + lane + i * team];
        }
        #[unroll]
        for i in 0..lane_dims {
            let at = first_dim(config) + lane + i * team;
            running.sums[q * lane_dims + i] = select(is_first, newest[(queries + 1) * dim + at], 0.0);
        }
        let score = adjusted(across_team(score, team, Fold::Sum), bias, q, 0usize, 0usize, config);
        running.maxima[q] = select(is_first, score, LOWEST);
        running.totals[q] = select(is_first && lane == 0, 1.0, 0.0);
    }
    running
}

/// Makes each key's scores the sums of those of its strips.
#[cube]
fn add_strips(scores: &mut Array<f32>, #[comptime] config: DecodeConfig) {
    let (queries, units, strips) = comptime!((config.queries, config.units(), config.strips()));
    if comptime!(strips > 1) {
        let mut all = Shared::<[f32]>::new_slice(comptime!(queries * units));
        #[unroll]
        for q in 0..queries {
            all[q * units + UNIT_POS as usize] = scores[q];
        }
        sync_cube();
        #[unroll]
        for q in 0..queries {
            let mut sum = 0.0f32;
            #[unroll]
            for strip in 0..strips {
                sum += all[q * units + strip * config.keys + UNIT_POS as usize % config.keys];
            }
            scores[q] = sum;
        }
        sync_cube();
    }
}

/// The weights of this lane's key, relative to the largest scores so far, which now include the team's.
#[cube]
fn weigh(
    running: &mut Running,
    scores: &Array<f32>,
    bias: &ComptimeOption<Box<[f32]>>,
    position: usize,
    key: usize,
    is_visible: bool,
    #[comptime] config: DecodeConfig,
) -> Array<f32> {
    let (queries, team, lane_dims) = comptime!((config.queries, config.target.team, config.lane_dims()));
    let mut weights = Array::<f32>::new(queries);
    #[unroll]
    for q in 0..queries {
        let score = adjusted(scores[q], bias, q, position, key, config);
        let score = select(is_visible, score, HIDDEN);
        let largest = across_team(score, team, Fold::Max).max(running.maxima[q]);
        let decay = exp2(running.maxima[q] - largest, comptime!(config.target.isa));
        weights[q] = exp2(score - largest, comptime!(config.target.isa));
        running.maxima[q] = largest;
        running.totals[q] = running.totals[q] * decay + weights[q];
        #[unroll]
        for i in 0..lane_dims {
            running.sums[q * lane_dims + i] *= decay;
        }
    }
    weights
}

/// Keeps the cube's part for each query; or where it has the one `live` split, writes the output.
#[cube]
fn merge_teams(
    running: &Running,
    merger: &mut Merger,
    row: usize,
    live: usize,
    #[comptime] config: DecodeConfig,
) {
    let (queries, team, teams) = comptime!((config.queries, config.target.team, config.teams()));
    let (dim, lane_dims) = comptime!((config.dim() / config.turns(), config.lane_dims()));
    let mut sums = Shared::<[f32]>::new_aligned_slice(comptime!(queries * teams * dim), 16usize);
    let mut maxima = Shared::<[f32]>::new_slice(comptime!(queries * teams));
    let mut totals = Shared::<[f32]>::new_slice(comptime!(queries * teams));
    let (unit, own_team) = (UNIT_POS as usize, UNIT_POS as usize % config.keys / team);
    #[unroll]
    for q in 0..queries {
        let total = across_team(running.totals[q], team, Fold::Sum);
        if unit % team == 0 && unit < config.keys {
            maxima[q * teams + own_team] = running.maxima[q];
            totals[q * teams + own_team] = total;
        }
    }
    #[unroll]
    for turn in 0..comptime!(config.turns()) {
        if comptime!(turn > 0) {
            sync_cube();
        }
        if first_dim(config) / dim == turn {
            #[unroll]
            for i in 0..comptime!(queries * lane_dims) {
                let (part, own) = (i / lane_dims * teams + own_team, i % lane_dims * team + unit % team);
                sums[part * dim + first_dim(config) % dim + own] = running.sums[i];
            }
        }
        sync_cube();
        for at in range_stepped(unit, comptime!(queries * dim / 4), comptime!(config.units())) {
            let (q, quad) = (at / comptime!(dim / 4), at % comptime!(dim / 4));
            let mut parts = Sequence::<Part>::new();
            #[unroll]
            for i in 0..teams {
                let part = q * teams + i;
                let mut four = Floats::new(0.0f32);
                #[unroll]
                for e in 0..4usize {
                    four.insert(e, sums[part * dim + 4 * quad + e]);
                }
                parts.push(Part { largest: maxima[part], total: totals[part], sums: four });
            }
            let (query, part) =
                (CUBE_POS_X as usize * queries + q, merged(&parts, comptime!(config.target.isa)));
            let quad = comptime!(turn * dim / 4) + quad;
            if live == 1 {
                merger.finish(row, query, quad, &part);
            } else {
                merger.keep(query, quad, &part);
            }
        }
    }
}

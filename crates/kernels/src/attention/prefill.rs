//! Attention for sequences of many new tokens, on matrix cores, with online softmax.
//!
//! A cube takes one key-value head and a tile of query rows, where a row is a token and one head of the
//! group. Scores never leave the registers. In f16, values load while scores are computed, and the next
//! keys while values are summed.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::pages::{Reader, Side};
use super::{
    Batch, Cache, HIDDEN, Heads, LOWEST, PAGE, Pattern, Span, Tiling, capped, first_visible, sink_weight,
};
use crate::chunk::{Chunk, filled, pack};
use crate::gpu::{AttentionTile, Gpu, Isa, cubes, slice, units};
use crate::stage::Stage;
use crate::team::Fold;
use crate::tile::{self, COLUMNS, Form, LANES, Shape, Sums};
use crate::vendor::exp2;

pub fn launch(cache: &Cache, queries: &Handle, batch: &Batch, out: &Handle) {
    let (gpu, heads) = (&cache.gpu, cache.heads);
    let config = PrefillConfig::new(gpu, heads, cache.pattern);
    let grid = cubes(heads.key_value, config.tiling().tiles(batch.shape), 1);
    let queries = slice::<u32>(queries, batch.shape.rows * heads.query * heads.padded_dim() / 2);
    let out = slice::<f32>(out, batch.shape.rows * heads.query * heads.dim);
    let (keys, values) = (cache.keys.reader(), cache.values.reader());
    let (table, cube) = (batch.argument(), units(config.units()));
    // SAFETY: `Batch` vouches for its rows and pages; rows and pages past a sequence's last are clamped.
    unsafe {
        prefill_attention::launch_unchecked(
            &gpu.client,
            grid,
            cube,
            if heads.dim.is_multiple_of(4) { 4 } else { 2 },
            queries,
            keys,
            values,
            table,
            cache.sinks_argument().into(),
            out,
            batch.shape.spans as u32,
            cache.window,
            config,
        )
    };
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct PrefillConfig {
    heads: Heads,
    pattern: Pattern,
    form: Form,
    tile: AttentionTile,
}

impl PrefillConfig {
    fn new(gpu: &Gpu, heads: Heads, pattern: Pattern) -> Self {
        let mut config = Self { heads, pattern, form: Form::of(gpu.target.isa), tile: gpu.tuning.attention };
        // Quantised pages take the small tile, since no larger one has been run with them.
        if heads.padded_dim() > 128 || heads.is_quantized || config.shared_bytes() > gpu.shared_memory() {
            config.tile = AttentionTile { lane_rows: config.fewest_rows(), pages: 1, ..config.tile };
        }
        // RDNA3's operands take twice the registers. More units make up for it: each stages less.
        if heads.padded_dim() > 128 && config.form.isa == Isa::Rdna3 {
            config.tile.planes *= 2;
        }
        config
    }

    fn fewest_rows(self) -> usize {
        if self.form.isa == Isa::Nvidia { 2 } else { 1 }
    }

    /// With more rows than the fewest, the sums leave no registers for the queries.
    fn shares_queries(self) -> bool {
        self.tile.lane_rows > self.fewest_rows()
    }

    fn units(self) -> usize {
        self.tile.planes * LANES
    }

    fn plane_rows(self) -> usize {
        self.tile.lane_rows * self.form.row_step
    }

    fn cube_rows(self) -> usize {
        self.tile.planes * self.plane_rows()
    }

    fn tiling(self) -> Tiling {
        Tiling::new(self.heads.group(), self.cube_rows())
    }

    fn keys(self) -> usize {
        self.tile.pages * PAGE
    }

    /// A lane's chunks of one query.
    fn query_chunks(self) -> usize {
        self.heads.padded_dim() / 8 / self.form.row_lanes
    }

    /// On NVIDIA, four lanes read the same column of four chunks together: padding parts their banks.
    fn shape(self, columns: usize) -> Shape {
        let chunk_stride = columns + if self.form.share == 4 { 2 } else { 0 };
        Shape {
            form: self.form,
            rows: self.tile.lane_rows,
            tiles: columns / COLUMNS,
            column_stride: 1,
            chunk_stride,
        }
    }

    fn scores(self) -> Shape {
        self.shape(self.keys())
    }

    fn outputs(self) -> Shape {
        self.shape(self.heads.padded_dim())
    }

    /// Chunks of shared memory for keys, values and queries.
    fn staged(self) -> (usize, usize, usize) {
        let queries =
            if self.shares_queries() { self.units() * self.tile.lane_rows * self.query_chunks() } else { 0 };
        (
            self.heads.padded_dim() / 8 * self.scores().chunk_stride,
            self.keys() / 8 * self.outputs().chunk_stride,
            queries,
        )
    }

    fn shared_bytes(self) -> usize {
        let (keys, values, queries) = self.staged();
        (keys + values + queries) * 16
    }
}

/// Starts to stage the pages from `first_key` on, each `[chunks][columns]` in the cache. A page lands
/// `page_stride` after the one before, and its rows `row_stride` apart.
#[cube]
fn stage_pages(
    cache: &Reader,
    table: &[u32],
    span: &Span,
    first_key: usize,
    staged: &mut [Chunk],
    #[comptime] side: Side,
    #[comptime] columns: usize,
    #[comptime] row_stride: usize,
    #[comptime] page_stride: usize,
    #[comptime] config: PrefillConfig,
) -> Stage {
    let (units, chunks) = comptime!((config.units(), config.heads.page_chunks()));
    let copies = comptime!(if config.heads.is_quantized { 0 } else { chunks.div_ceil(units) });
    let last_page = span.last_key(comptime!(config.pattern)) / PAGE;
    let mut stage = Stage::new(comptime!(config.tile.pages * copies), comptime!(config.form.isa));
    #[unroll]
    for page in 0..comptime!(config.tile.pages) {
        let start = span.page_start(
            table,
            (first_key / PAGE + page).min(last_page),
            CUBE_POS_X as usize,
            comptime!(config.heads),
            comptime!(config.pattern),
        );
        let place = comptime!((columns, row_stride, page * page_stride, config.form));
        if comptime!(config.heads.is_quantized) {
            // Stored at once, in a real loop: holding them, or their addresses, would spill registers on RDNA.
            for chunk in range_stepped(UNIT_POS as usize, chunks, units) {
                staged[staged_at(chunk, place)] =
                    cache.chunk(start + chunk, side, comptime!(config.form.isa));
            }
        }
        #[unroll]
        for i in 0..copies {
            // Where the units do not divide a page, some chunks are copied twice.
            let chunk = (UNIT_POS as usize % units + comptime!(i * units)) % chunks;
            cache.stage(
                &mut stage,
                comptime!(page * copies + i),
                start + chunk,
                staged,
                staged_at(chunk, place),
            );
        }
    }
    stage
}

#[cube]
fn staged_at(chunk: usize, #[comptime] place: (usize, usize, usize, Form)) -> usize {
    let (columns, row_stride, first, form) = comptime!(place);
    chunk / columns * row_stride + tile::staged_column(chunk % columns, form) + first
}

#[cube]
fn stage_keys(
    keys: &Reader,
    table: &[u32],
    span: &Span,
    first_key: usize,
    staged: &mut [Chunk],
    #[comptime] config: PrefillConfig,
) -> Stage {
    stage_pages(
        keys,
        table,
        span,
        first_key,
        staged,
        Side::Keys,
        PAGE,
        comptime!(config.scores().chunk_stride),
        PAGE,
        config,
    )
}

#[cube]
fn stage_values(
    values: &Reader,
    table: &[u32],
    span: &Span,
    first_key: usize,
    staged: &mut [Chunk],
    #[comptime] config: PrefillConfig,
) -> Stage {
    let (dim, stride) = comptime!((config.heads.padded_dim(), config.outputs().chunk_stride));
    stage_pages(
        values,
        table,
        span,
        first_key,
        staged,
        Side::Values,
        dim,
        stride,
        comptime!(PAGE / 8 * stride),
        config,
    )
}

#[cube(launch_unchecked)]
fn prefill_attention<N: Size>(
    queries: &[Chunk],
    keys: &Reader,
    values: &Reader,
    table: &[u32],
    sinks: &ComptimeOption<Box<[f32]>>,
    out: &mut [Vector<f32, N>],
    spans: u32,
    window: u32,
    #[comptime] config: PrefillConfig,
) {
    let (heads, form, rows, group) =
        comptime!((config.heads, config.form, config.tile.lane_rows, config.heads.group()));
    let (key_chunks, value_chunks, query_chunks) = comptime!(config.staged());
    let mut staged_keys = Shared::<[Chunk]>::new_slice(key_chunks);
    let mut staged_values = Shared::<[Chunk]>::new_slice(value_chunks);
    let mut staged_queries = Shared::<[Chunk]>::new_slice(comptime!(query_chunks.max(1)));

    // Late tiles see the most keys: start them first.
    let (span, own_tile) =
        Span::of_tile(table, spans, from_end(CUBE_POS_Y, CUBE_COUNT_Y), comptime!(config.tiling()));
    let cube_row = own_tile * comptime!(config.cube_rows());
    if span.tokens < 2 || cube_row >= span.tokens * group {
        terminate!();
    }
    let last_row = span.tokens * group - 1;
    let pattern = comptime!(config.pattern);
    let first_position = span.last_visible(cube_row / group, pattern);
    let last_position =
        span.last_visible((cube_row + comptime!(config.cube_rows() - 1)).min(last_row) / group, pattern);
    let step = comptime!(config.keys());
    let first_step = first_visible(first_position, window) / step;
    let first_stage = stage_keys(keys, table, &span, first_step * step, &mut staged_keys, config);

    let lane_row =
        cube_row + UNIT_POS as usize / LANES * comptime!(config.plane_rows()) + tile::first_row(form);
    let own_chunks = comptime!(config.query_chunks());
    let mut positions = Array::<usize>::new(rows);
    let mut held_queries = Array::<Chunk>::new(comptime!(rows * own_chunks));
    #[unroll]
    for r in 0..rows {
        let row = (lane_row + comptime!(r * form.row_step)).min(last_row);
        positions[r] = span.last_visible(row / group, pattern);
        let at = head_of(&span, row, heads) * comptime!(heads.padded_dim() / 8) + tile::sum_part(form);
        #[unroll]
        for i in 0..own_chunks {
            let chunk = queries[at + comptime!(i * form.row_lanes)];
            if comptime!(config.shares_queries()) {
                staged_queries[comptime!((r * own_chunks + i) * config.units()) + UNIT_POS as usize] = chunk;
            } else {
                held_queries[r * own_chunks + i] = chunk;
            }
        }
    }
    let mut softmax = Softmax { references: filled(rows, LOWEST), totals: filled(rows, 0.0) };
    let mut sums = Sums::zeros(comptime!(config.outputs()));
    first_stage.finish(&mut staged_keys);

    for i in first_step..last_position / step + 1 {
        let first_key = i * step;
        let stage = stage_values(values, table, &span, first_key, &mut staged_values, config);
        let mut scores = score(&held_queries, &staged_queries, &staged_keys, config);
        if first_key + step > first_position + 1 || first_key < first_visible(last_position, window) {
            hide(&mut scores, &positions, first_key, window, config);
        }
        softmax.absorb(&mut scores, &mut sums, config);
        stage.finish(&mut staged_values);

        let stage = stage_keys(keys, table, &span, first_key + step, &mut staged_keys, config);
        add_values(&scores, &staged_values, &mut sums, config);
        stage.finish(&mut staged_keys);
    }

    let vector = N::value().comptime();
    let (row_sums, first_dim) = (comptime!(config.outputs().row_sums()), tile::first_column(form));
    #[unroll]
    for r in 0..rows {
        let row = lane_row + comptime!(r * form.row_step);
        let head = CUBE_POS_X as usize * group + row % group;
        let sink = sink_weight(sinks, head, softmax.references[r], comptime!(form.isa));
        let inverse = 1.0 / (tile::across_row(softmax.totals[r], form, Fold::Sum) + sink);
        if row <= last_row {
            let at = head_of(&span, row, heads) * heads.dim;
            #[unroll]
            for i in 0..comptime!(row_sums / vector) {
                let dim = first_dim + comptime!(form.column_offset(i * vector));
                let mut values = Vector::<f32, N>::new(0.0f32);
                #[unroll]
                for e in 0..vector {
                    values.insert(e, sums.get(r, comptime!(i * vector + e)) * inverse);
                }
                if comptime!(heads.dim == heads.padded_dim()) || dim < heads.dim {
                    out[(at + dim) / vector] = values;
                }
            }
        }
    }
}

#[cube]
fn from_end(index: u32, count: u32) -> usize {
    (count - 1 - index) as usize
}

/// Which of the step's `[token][query head]` a row of this cube's sequence is.
#[cube]
fn head_of(span: &Span, row: usize, #[comptime] heads: Heads) -> usize {
    let group = comptime!(heads.group());
    (span.first_row + row / group) * heads.query + CUBE_POS_X as usize * group + row % group
}

#[cube]
fn score(held: &Array<Chunk>, staged: &[Chunk], keys: &[Chunk], #[comptime] config: PrefillConfig) -> Sums {
    let (form, shape, own_chunks) = comptime!((config.form, config.scores(), config.query_chunks()));
    let mut scores = Sums::zeros(shape);
    #[unroll(form.unrolls())]
    for product in 0..own_chunks {
        let mut left = Sequence::<Chunk>::new();
        #[unroll]
        for r in 0..comptime!(shape.rows) {
            let own = product + comptime!(r * own_chunks);
            let chunk = if comptime!(config.shares_queries()) {
                staged[own * comptime!(config.units()) + UNIT_POS as usize]
            } else {
                held[own]
            };
            tile::push_row(&mut left, chunk, form);
        }
        let chunk = tile::chunk_part(form) + product * form.row_lanes;
        scores.multiply(&left, keys, chunk * shape.chunk_stride);
    }
    #[unroll]
    for i in 0..comptime!(config.pattern.soft_cap.map_or(0, |_| shape.rows * shape.row_sums())) {
        let (r, index) = comptime!((i / shape.row_sums(), i % shape.row_sums()));
        let score = capped(scores.get(r, index), comptime!(config.pattern), comptime!(form.isa));
        scores.set(r, index, score);
    }
    scores
}

#[cube]
fn hide(
    scores: &mut Sums,
    positions: &Array<usize>,
    first_key: usize,
    window: u32,
    #[comptime] config: PrefillConfig,
) {
    let count = comptime!(config.scores().row_sums());
    let own_key = (first_key + tile::first_column(comptime!(config.form))) as i32;
    #[unroll]
    for r in 0..comptime!(config.tile.lane_rows) {
        let (first, last) =
            (first_visible(positions[r], window) as i32 - own_key, positions[r] as i32 - own_key);
        #[unroll]
        for i in 0..count {
            let offset = comptime!(config.form.column_offset(i) as i32);
            let score = select(first <= offset && last >= offset, scores.get(r, i), HIDDEN);
            scores.set(r, i, score);
        }
    }
}

/// How far, in powers of two, a score may lead its row's reference before the sums are rescaled. With
/// some slack that is rare, and the weights still fit f16.
const SLACK: f32 = 8.0;

/// For each row: the score that weights are relative to, and this lane's share of the weights' sum.
#[derive(CubeType)]
struct Softmax {
    references: Array<f32>,
    totals: Array<f32>,
}

#[cube]
impl Softmax {
    /// Turns `scores` into weights, and rescales `sums` to match.
    fn absorb(&mut self, scores: &mut Sums, sums: &mut Sums, #[comptime] config: PrefillConfig) {
        let (rows, count, isa) =
            comptime!((config.tile.lane_rows, config.scores().row_sums(), config.form.isa));
        let mut maxima = Array::<f32>::new(rows);
        let mut lead = 0.0f32;
        #[unroll]
        for r in 0..rows {
            let mut largest = self.references[r];
            #[unroll]
            for i in 0..count {
                largest = largest.max(scores.get(r, i));
            }
            maxima[r] = tile::across_row(largest, comptime!(config.form), Fold::Max);
            lead = lead.max(maxima[r] - self.references[r]);
        }
        // The lanes that share a row share all their rows, and so agree.
        if lead > SLACK {
            #[unroll]
            for r in 0..rows {
                let decay = exp2(self.references[r] - maxima[r], isa);
                self.references[r] = maxima[r];
                self.totals[r] *= decay;
                #[unroll]
                for i in 0..comptime!(config.outputs().row_sums()) {
                    let sum = sums.get(r, i) * decay;
                    sums.set(r, i, sum);
                }
            }
        }
        #[unroll]
        for i in 0..comptime!(rows * count) {
            let (r, index) = comptime!((i / count, i % count));
            let weight = exp2(scores.get(r, index) - self.references[r], isa);
            scores.set(r, index, weight);
            self.totals[r] += weight;
        }
    }
}

#[cube]
fn add_values(weights: &Sums, values: &[Chunk], sums: &mut Sums, #[comptime] config: PrefillConfig) {
    let (form, shape, runs) = comptime!((config.form, config.outputs(), config.scores().row_sums() / 8));
    let mut packed = Array::<Chunk>::new(comptime!(shape.rows * runs));
    #[unroll]
    for i in 0..comptime!(shape.rows * runs) {
        packed[i] = pack(&weights.run(comptime!(i / runs), comptime!(i % runs)));
    }
    #[unroll(form.unrolls())]
    for run in 0..runs {
        let mut left = Sequence::<Chunk>::new();
        #[unroll]
        for r in 0..comptime!(shape.rows) {
            tile::push_row(&mut left, packed[comptime!(r * runs) + run], form);
        }
        let chunk = tile::chunk_part(form) + run * form.row_lanes;
        sums.multiply(&left, values, chunk * shape.chunk_stride);
    }
}

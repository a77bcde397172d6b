//! Grouped-query attention over a paged cache of f16 or 8-bit values, with rotary positions.
//!
//! A page holds, for each head, keys as `[dim / 8][slot][8]` and values as `[slot / 8][dim][8]`. Either
//! way a chunk runs along the dimension that its product sums over, and neighbouring lanes read
//! neighbouring chunks. Heads are padded with zeros to a multiple of 32 values. In keys and queries,
//! the two values that turn together lie side by side.

mod bias;
mod cooperative;
mod decode;
mod fork;
mod fresh;
mod pages;
mod prefill;
mod rotate;
mod sliced;
mod softmax;
pub(crate) mod span;
mod sparse;
mod warpgroups;

use std::f32::consts::LOG2_E;
use std::f64::consts::TAU;

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::Entries;
use crate::gpu::{Gpu, slice};
use crate::target::Isa;
use crate::vendor::exp2;
use fresh::{Holds, fresh_argument};
use pages::Store;
pub(crate) use prefill::shared_bytes;
pub use span::{ABSENT, AXES, Batch, SPAN_WORDS, StepShape};
use span::{Span, Tiling, first_visible};

/// Tokens in a page.
pub const PAGE: usize = 32;
/// The most values of a head that a cube works on at a time.
const SLICE: usize = 256;
/// The score of a key that a query may not see, and the higher one from which a running maximum starts.
const HIDDEN: f32 = -3e38;
const LOWEST: f32 = -1e30;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    /// Even, and at most `MAX_DIM`.
    pub dim: usize,
    /// Whether the cache holds them in 8 bits.
    pub is_quantized: bool,
}

impl Heads {
    /// A latent of 512 values, and a rotary key of 64.
    pub const MAX_DIM: usize = 576;

    fn group(self) -> usize {
        self.query / self.key_value
    }

    fn padded_dim(self) -> usize {
        self.slices() * self.slice_dim()
    }

    fn slice_dim(self) -> usize {
        self.dim.div_ceil(self.slices()).next_multiple_of(if self.slices() > 1 { 64 } else { 32 })
    }

    fn slices(self) -> usize {
        self.dim.div_ceil(SLICE)
    }

    /// One head's keys, or its values, in one page.
    fn page_chunks(self) -> usize {
        PAGE * self.padded_dim() / 8
    }

    /// The card's memory for one page of one layer.
    pub fn page_bytes(self) -> usize {
        2 * Store::bytes(self.key_value * self.page_chunks(), self.is_quantized)
    }
}

/// What a layer's attention computes, beyond the shape of its heads.
pub struct AttentionParams<'a> {
    /// Radians for each position, of each pair that turns: in an ordinary sequence, and in a long one.
    pub frequencies: [&'a [f64]; 2],
    /// For each of those pairs, the axis that it turns along. With none, it turns by its token's own position.
    pub axes: &'a [usize],
    /// Multiplies the pairs that turn.
    pub rotary_factor: f32,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// How many keys a query sees up to its own, that among them. Where it is not causal, it sees as far ahead.
    pub window: Option<usize>,
    pub is_causal: bool,
    /// Whether, though it is causal, a query in the image that ends its span sees all of that.
    pub sees_whole_images: bool,
    /// Whether the layer takes each span's second list of pages.
    pub keeps_window: bool,
    /// For each query head, the score of a key that has no value.
    pub sinks: Option<&'a [f32]>,
    /// The epsilon of an RMSNorm of each value, which has no weights.
    pub value_norm: Option<f32>,
    /// For each query head, what is added to the scores of keys from some distance back to as far ahead.
    pub position_bias: Option<&'a [f32]>,
    /// Whether the keys are those of each span's source.
    pub is_cross: bool,
}

/// RMSNorm of each query and key, ahead of the rotation.
#[derive(Clone, Copy)]
pub struct HeadNorms<'a> {
    pub query: &'a Handle,
    pub key: &'a Handle,
    pub epsilon: f32,
}

/// The part of `AttentionParams` that kernels are specialised on.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Pattern {
    /// How many keys after its own a query sees. `None` for all.
    ahead: Option<usize>,
    sees_whole_images: bool,
    /// The bits of an f32.
    soft_cap: Option<u32>,
    keeps_window: bool,
    /// The distance past which a position bias stays the same.
    bias_reach: Option<usize>,
    is_cross: bool,
}

/// `cap * tanh(score / cap)`, of a score that is in powers of two.
#[cube]
fn capped(score: f32, #[comptime] pattern: Pattern, #[comptime] isa: Isa) -> f32 {
    if comptime!(pattern.soft_cap.is_some()) {
        let cap = comptime!(f32::from_bits(pattern.soft_cap.unwrap()));
        (1.0 - 2.0 / (exp2(score * comptime!(2.0 / cap), isa) + 1.0)) * comptime!(cap * LOG2_E)
    } else {
        score
    }
}

/// What a head's sink adds to a sum of weights that are relative to the score `reference`.
#[cube]
fn sink_weight(sinks: &ComptimeOption<Box<[f32]>>, head: usize, reference: f32, #[comptime] isa: Isa) -> f32 {
    #[comptime]
    match sinks {
        ComptimeOption::Some(sinks) => exp2(sinks[head] - reference, isa),
        ComptimeOption::None => 0.0f32.runtime(),
    }
}

/// One layer's keys and values.
pub struct Cache {
    gpu: Gpu,
    heads: Heads,
    pattern: Pattern,
    keys: Store,
    values: Store,
    /// For each pair of a head, the angle of one position in 2⁻³² turns. Integers wrap at a whole turn,
    /// so the angle is as exact at position 100,000 as at 1.
    turns: Handle,
    /// Pairs that turn. `turns` has two lists of them.
    pairs: usize,
    /// Whether `turns` ends with each pair's axis.
    has_axes: bool,
    rotary_factor: f32,
    value_norm: Option<f32>,
    /// Queries are multiplied by it, so that softmax can use powers of two.
    scale: f32,
    window: u32,
    /// In powers of two.
    sinks: Option<Handle>,
    position_bias: Option<Handle>,
    /// See `Merger`.
    arrivals: Handle,
}

impl Cache {
    pub fn new(gpu: &Gpu, heads: Heads, pages: usize, settings: &AttentionParams) -> Self {
        let AttentionParams {
            frequencies,
            axes,
            rotary_factor,
            scale,
            soft_cap,
            window,
            is_causal,
            sees_whole_images,
            keeps_window,
            sinks,
            value_norm,
            position_bias,
            is_cross,
        } = *settings;
        let pairs = frequencies[0].len();
        assert!((2 * pairs..=Heads::MAX_DIM).contains(&heads.dim) && frequencies[1].len() == pairs);
        assert!(heads.query.is_multiple_of(heads.key_value) && pages <= Self::max_pages(gpu, heads));
        let chunks = pages * heads.key_value * heads.page_chunks();
        let turn = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2f64.powi(32)).round() as u64 as u32;
        // The last is for the pairs that do not turn.
        let mut turns: Vec<u32> = frequencies.into_iter().flatten().map(turn).chain([0]).collect();
        assert!([0, pairs].contains(&axes.len()) && axes.iter().all(|&axis| axis < AXES));
        turns.extend(axes.iter().map(|&axis| axis as u32));
        assert!(sinks.is_none_or(|sinks| sinks.len() == heads.query));
        assert!(position_bias.is_none_or(|bias| bias.len() % (2 * heads.query) == heads.query));
        let in_powers_of_two = |scores: &[f32]| {
            let scores = Vec::from_iter(scores.iter().map(|score| score * LOG2_E));
            gpu.client.create_from_slice(bytemuck::cast_slice(&scores))
        };
        let cache = Self {
            sinks: sinks.map(in_powers_of_two),
            position_bias: position_bias.map(in_powers_of_two),
            arrivals: gpu.client.create_from_slice(&vec![
                0;
                gpu.splits(1, gpu.tuning.attention_planes)
                    * size_of::<u32>()
            ]),
            gpu: gpu.clone(),
            heads,
            pattern: Pattern {
                ahead: if is_causal { Some(0) } else { window.map(|window| window - 1) },
                sees_whole_images: sees_whole_images && is_causal,
                soft_cap: soft_cap.map(f32::to_bits),
                keeps_window,
                bias_reach: position_bias.map(|bias| bias.len() / heads.query / 2),
                is_cross,
            },
            keys: Store::new(gpu, chunks, heads.is_quantized),
            values: Store::new(gpu, chunks, heads.is_quantized),
            turns: gpu.client.create_from_slice(bytemuck::cast_slice(&turns)),
            pairs,
            has_axes: !axes.is_empty(),
            rotary_factor,
            value_norm,
            scale: scale * LOG2_E,
            window: window.map_or(u32::MAX, |window| window.min(u32::MAX as usize) as u32),
        };
        // Hidden values are multiplied by zero, not skipped: so none may ever be other than finite.
        cache.keys.clear(gpu);
        cache.values.clear(gpu);
        cache
    }

    /// The most pages that one allocation, and a 32-bit index, can hold.
    pub fn max_pages(gpu: &Gpu, heads: Heads) -> usize {
        gpu.allocation_limit().min(u32::MAX as usize) / (heads.page_bytes() / 2)
    }

    /// The buffers that have a part of each page.
    pub fn entries(&self) -> Vec<Entries> {
        let chunks = self.heads.key_value * self.heads.page_chunks();
        [&self.keys, &self.values].into_iter().flat_map(|store| store.entries(&self.gpu, chunks)).collect()
    }

    fn sinks_argument(&self) -> Option<BufferArg> {
        self.sinks.as_ref().map(|sinks| slice::<f32>(sinks, self.heads.query))
    }

    fn bias_argument(&self) -> Option<BufferArg> {
        let (bias, reach) = self.position_bias.as_ref().zip(self.pattern.bias_reach)?;
        Some(slice::<f32>(bias, self.heads.query * (2 * reach + 1)))
    }

    /// Stores the batch's keys and values and attends. A row of `joined` is a token's queries, keys and
    /// values, not yet rotated. In cross-attention it is only the queries.
    pub fn attend(&self, joined: &Handle, norms: Option<HeadNorms>, batch: &Batch) -> Handle {
        let out = self.gpu.floats(batch.shape.rows * self.heads.query * self.heads.dim);
        let holds = if self.pattern.is_cross { Holds::Queries } else { Holds::All };
        let fresh = || fresh_argument(self, joined, norms, batch.shape.rows, holds);
        // Each of the two passes over the other's spans.
        if batch.shape.decodes {
            decode::launch(self, fresh(), batch, &out);
        }
        if batch.shape.prefills {
            let queries = rotate::launch(self, fresh(), batch);
            if self.heads.slices() > 1 {
                sliced::launch(self, &queries, batch, &out);
            } else if let Some(groups) =
                self.gpu.tuning.attention_groups.filter(|_| warpgroups::serves(self.heads))
            {
                warpgroups::launch(self, groups, &queries, batch, &out);
            } else if let Some(config) = cooperative::config_for(self) {
                cooperative::launch(self, config, &queries, batch, &out);
            } else {
                prefill::launch(self, &queries, batch, &out);
            }
        }
        out
    }

    /// Stores a row of keys and values for each token of the batch, at its sequence's source.
    ///
    /// # Safety
    /// Each span must start at position 0, and be as long as its source.
    pub unsafe fn remember(&self, keys_and_values: &Handle, batch: &Batch) {
        assert!(self.pattern.is_cross);
        let fresh = fresh_argument(self, keys_and_values, None, batch.shape.rows, Holds::KeysAndValues);
        rotate::launch(self, fresh, batch);
    }

    /// Makes the copies of pages that the batch asks for.
    pub fn fork(&self, batch: &Batch) {
        fork::launch(self, batch);
    }
}

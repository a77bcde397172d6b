//! The paged cache of keys and values.

use std::borrow::Cow;
use std::cell::RefCell;

use portfire_sched::{Limits, PAGE, Span};

use crate::ops::PlainCache;
use crate::placement::Runs;
use crate::{AttentionShape, Placement, Spread};

/// How the cache holds keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvCache {
    /// In half precision.
    #[default]
    F16,
    /// In 8 bits, with a scale for each 32: a little over half the memory.
    Q8_0,
}

/// What a cache must have room for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub sequences: usize,
    /// Tokens in each.
    pub context: usize,
    /// Tokens in all, where that is less than a context for each.
    pub pool: Option<usize>,
    pub step_tokens: usize,
    /// Slots for the sequences that cross-attention reads.
    pub sources: usize,
    /// Whether a span may ask for a copy of a page.
    pub forks: bool,
    /// F16, if there are forks.
    pub values: KvCache,
}

impl Capacity {
    /// The page after the sequences' own, for rows that only fill a batch.
    pub fn scratch_page(self) -> usize {
        let each = self.context.div_ceil(PAGE);
        self.pool.map_or(usize::MAX, |tokens| tokens.div_ceil(PAGE)).clamp(each, each * self.sequences)
    }

    fn is_quantized(self) -> bool {
        self.values == KvCache::Q8_0
    }

    /// Where it saves memory, a layer with a window keeps a ring of this many pages for each sequence.
    fn ring(self, shape: &AttentionShape) -> Option<usize> {
        let ring = shape.window?.saturating_add(self.step_tokens).div_ceil(PAGE) + 1;
        (ring < self.context.div_ceil(PAGE)).then_some(ring)
    }

    fn pages(self, shape: &AttentionShape) -> usize {
        if let Some(length) = shape.source {
            return self.sources.max(1) * length.div_ceil(PAGE);
        }
        self.ring(shape).map_or(self.scratch_page(), |ring| ring * self.sequences) + 1
    }
}

pub struct Layer {
    pub shape: AttentionShape,
    pub storage: Storage,
    /// Which of the model's devices it is on.
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub(crate) site: usize,
    capacity: Capacity,
    page_bytes: usize,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum Storage {
    Plain(RefCell<PlainCache>),
    Cpu(RefCell<portfire_cpu::Cache>),
    #[cfg(feature = "gpu")]
    Gpu(portfire_kernels::Cache),
}

impl Layer {
    fn new(spread: &Spread, shape: &AttentionShape, capacity: Capacity) -> Self {
        let (site, pages, is_quantized) =
            (spread.site_of(shape.block), capacity.pages(shape), capacity.is_quantized());
        let placement = &spread.sites[site].placement;
        let storage = match &placement.runs {
            Runs::Cpu => {
                Storage::Cpu(portfire_cpu::Cache::new(heads_on_cpu(shape), pages, PAGE, is_quantized).into())
            }
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) if let Some(heads) = heads_on_card(shape, is_quantized) => {
                let settings = portfire_kernels::Settings {
                    frequencies: [false, true].map(|is_long| shape.frequencies(is_long)),
                    rotary_factor: shape.rotary.factor,
                    scale: shape.scale,
                    soft_cap: shape.soft_cap,
                    window: shape.window,
                    is_causal: shape.is_causal,
                    ring: capacity.ring(shape),
                    source: shape.source,
                };
                Storage::Gpu(
                    placement.resident(|| portfire_kernels::Cache::new(gpu, heads, pages, &settings)),
                )
            }
            _ => Storage::Plain(PlainCache::new(pages).into()),
        };
        Self {
            shape: shape.clone(),
            storage,
            site,
            capacity,
            page_bytes: measure_page(placement, shape, is_quantized).0,
        }
    }

    /// The page for each 32 positions of a span's sequence, in this layer.
    pub(crate) fn pages<'a>(&self, span: &'a Span) -> Cow<'a, [u32]> {
        if let Some(count) = self.shape.source.map(|length| length.div_ceil(PAGE) as u32) {
            return (span.source * count..(span.source + 1) * count).collect();
        }
        let Some(length) = self.capacity.ring(&self.shape) else { return Cow::from(&span.pages[..]) };
        let first = span.ring.map_or(self.capacity.sequences, |ring| ring as usize) * length;
        (0..span.pages.len()).map(|page| (first + page % length) as u32).collect()
    }
}

fn heads_on_cpu(shape: &AttentionShape) -> portfire_cpu::Heads {
    portfire_cpu::Heads { query: shape.query_heads, key_value: shape.key_value_heads, dim: shape.head_dim }
}

#[cfg(feature = "gpu")]
fn heads_on_card(shape: &AttentionShape, is_quantized: bool) -> Option<portfire_kernels::Heads> {
    use portfire_kernels::Heads;
    let heads = Heads {
        query: shape.query_heads,
        key_value: shape.key_value_heads,
        dim: shape.head_dim,
        is_quantized,
    };
    (heads.dim <= Heads::MAX_DIM).then_some(heads)
}

/// The memory that a page takes, and the most pages that the device can address.
fn measure_page(placement: &Placement, shape: &AttentionShape, is_quantized: bool) -> (usize, usize) {
    match &placement.runs {
        Runs::Cpu => (portfire_cpu::Cache::page_bytes(heads_on_cpu(shape), PAGE, is_quantized), usize::MAX),
        #[cfg(feature = "gpu")]
        Runs::Gpu(gpu) if let Some(heads) = heads_on_card(shape, is_quantized) => {
            (heads.page_bytes(), portfire_kernels::Cache::max_pages(gpu, heads))
        }
        _ => (PAGE * 2 * shape.widths().1 * size_of::<f32>(), usize::MAX),
    }
}

/// Every attention layer's keys and values. A page's number means the same tokens in each.
pub struct Cache {
    pub(crate) layers: Vec<Layer>,
    pub capacity: Capacity,
    pub spread: Spread,
}

impl Cache {
    pub fn new(spread: Spread, shapes: &[AttentionShape], capacity: Capacity) -> Self {
        Self {
            layers: shapes.iter().map(|shape| Layer::new(&spread, shape, capacity)).collect(),
            capacity,
            spread,
        }
    }

    /// The memory that such a cache takes, and whether the device can address each layer's.
    pub fn measure(placement: &Placement, shapes: &[AttentionShape], capacity: Capacity) -> (u64, bool) {
        shapes.iter().fold((0, true), |(bytes, is_addressable), shape| {
            let (pages, (page_bytes, most)) =
                (capacity.pages(shape), measure_page(placement, shape, capacity.is_quantized()));
            let own = (pages as u64).saturating_mul(page_bytes as u64);
            (own.saturating_add(bytes), is_addressable && pages <= most)
        })
    }

    /// What the scheduler must keep to.
    pub fn limits(&self) -> Limits {
        let (capacity, shapes) = (self.capacity, self.layers.iter().map(|layer| &layer.shape));
        Limits {
            pages: capacity.scratch_page(),
            rows: capacity.step_tokens,
            sequences: capacity.sequences,
            ring_window: shapes.clone().filter_map(|shape| capacity.ring(shape).and(shape.window)).min(),
            short_length: shapes.filter_map(|shape| Some(shape.rotary.long.as_ref()?.0)).min(),
        }
    }

    /// The bytes that a new token reads, after `length` others.
    pub fn bytes_read(&self, length: usize) -> usize {
        let visible =
            |layer: &Layer| layer.shape.source.unwrap_or(length.min(layer.shape.window.unwrap_or(length)));
        self.layers.iter().map(|layer| visible(layer) * layer.page_bytes / PAGE).sum()
    }

    /// Whether any layer runs as its plain twin.
    pub fn has_plain_layer(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.storage, Storage::Plain(_)))
    }

    /// Wipes what a failed step may have left, which could spoil later sequences.
    pub fn clear(&self) {
        #[cfg(feature = "gpu")]
        self.spread.stores().for_each(crate::store::Store::clear);
        for layer in &self.layers {
            match &layer.storage {
                Storage::Plain(cache) => {
                    drop(cache.replace(PlainCache::new(self.capacity.pages(&layer.shape))))
                }
                // It skips what is hidden, where the others multiply it by zero.
                Storage::Cpu(_) => {}
                #[cfg(feature = "gpu")]
                Storage::Gpu(cache) => cache.clear(),
            }
        }
    }

    /// Replaces every buffer, a layer at a time.
    pub fn renew(&mut self) {
        #[cfg(feature = "gpu")]
        self.spread.stores().for_each(crate::store::Store::renew);
        for layer in &mut self.layers {
            *layer = Layer::new(&self.spread, &layer.shape, self.capacity);
        }
    }
}

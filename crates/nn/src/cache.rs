//! The paged cache of keys and values.

use std::cell::RefCell;

use portfire_sched::PAGE;

use crate::ops::PlainCache;
use crate::placement::Runs;
use crate::{Error, Placement, Result};

/// What one layer's attention computes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionShape {
    pub query_heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// Rotary angles, in radians for each position: one for each pair of a head.
    pub frequencies: Vec<f64>,
    /// What scores are multiplied by.
    pub scale: f32,
    /// How many keys a query sees, its own among them.
    pub window: Option<usize>,
}

impl AttentionShape {
    /// Causal attention over all earlier keys, with heads twice as long as `frequencies`, and the usual scale.
    pub fn new(query_heads: usize, key_value_heads: usize, frequencies: Vec<f64>) -> Self {
        let head_dim = 2 * frequencies.len();
        let scale = (head_dim as f32).powf(-0.5);
        Self { query_heads, key_value_heads, head_dim, frequencies, scale, window: None }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { query_heads, key_value_heads, head_dim, .. } = *self;
        let problem = if query_heads == 0 || !query_heads.is_multiple_of(key_value_heads) {
            format!("{query_heads} query heads cannot be shared among {key_value_heads} key-value heads")
        } else if head_dim == 0 || head_dim != 2 * self.frequencies.len() {
            format!("heads of {head_dim} values do not match {} rotary frequencies", self.frequencies.len())
        } else if self.window == Some(0) {
            "a sliding window of 0 leaves nothing to attend to".into()
        } else {
            return Ok(());
        };
        Err(Error::Setting(problem))
    }

    #[cfg(feature = "gpu")]
    fn on_card(&self) -> Option<portfire_kernels::Heads> {
        let heads = portfire_kernels::Heads {
            query: self.query_heads,
            key_value: self.key_value_heads,
            dim: self.head_dim,
        };
        (self.head_dim <= portfire_kernels::Heads::MAX_DIM).then_some(heads)
    }
}

pub struct Layer {
    pub shape: AttentionShape,
    pub storage: Storage,
}

pub enum Storage {
    Plain(RefCell<PlainCache>),
    Cpu(RefCell<portfire_cpu::Cache>),
    #[cfg(feature = "gpu")]
    Gpu(portfire_kernels::Cache),
}

/// Every attention layer's keys and values. A page's number means the same tokens in each.
pub struct Cache {
    pub(crate) layers: Vec<Layer>,
    pub(crate) pages: usize,
}

impl Cache {
    pub fn new(placement: &Placement, shapes: &[AttentionShape], pages: usize) -> Self {
        let storage = |shape: &AttentionShape| match &placement.runs {
            Runs::Cpu => {
                let (query, key_value, dim) = (shape.query_heads, shape.key_value_heads, shape.head_dim);
                Storage::Cpu(
                    portfire_cpu::Cache::new(portfire_cpu::Heads { query, key_value, dim }, pages, PAGE)
                        .into(),
                )
            }
            #[cfg(feature = "gpu")]
            Runs::Gpu(gpu) if let Some(heads) = shape.on_card() => Storage::Gpu(placement.resident(|| {
                portfire_kernels::Cache::new(gpu, heads, pages, &shape.frequencies, shape.scale, shape.window)
            })),
            _ => Storage::Plain(PlainCache::new(pages).into()),
        };
        Self {
            layers: shapes
                .iter()
                .map(|shape| Layer { shape: shape.clone(), storage: storage(shape) })
                .collect(),
            pages,
        }
    }

    /// The memory that one page takes over all layers, and the most pages that the device can address.
    pub fn measure(placement: &Placement, shapes: &[AttentionShape]) -> (usize, usize) {
        let layer = |shape: &AttentionShape| {
            let values = PAGE * 2 * shape.key_value_heads * shape.head_dim;
            match &placement.runs {
                Runs::Cpu => (values * size_of::<half::f16>(), usize::MAX),
                #[cfg(feature = "gpu")]
                Runs::Gpu(gpu) if let Some(heads) = shape.on_card() => {
                    (heads.page_bytes(), portfire_kernels::Cache::max_pages(gpu, heads))
                }
                _ => (values * size_of::<f32>(), usize::MAX),
            }
        };
        shapes
            .iter()
            .map(layer)
            .fold((0, usize::MAX), |(bytes, most), layer| (bytes + layer.0, most.min(layer.1)))
    }

    /// Whether any layer runs as its plain twin.
    pub fn has_plain_layer(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.storage, Storage::Plain(_)))
    }

    /// Wipes what a failed step may have left, which could spoil later sequences.
    pub fn clear(&self) {
        #[cfg(feature = "gpu")]
        for layer in &self.layers {
            if let Storage::Gpu(cache) = &layer.storage {
                cache.clear();
            }
        }
    }
}

//! What an encoder-decoder does to the cache besides attending. Neither gives a tensor, so each goes
//! straight to the layer's storage.

use burn::tensor::Tensor;
use portfire_sched::{PAGE, Span};

use crate::Step;
use crate::cache::{Layer, Storage};

/// Stores a row of keys and then values for each position of the source of the step's one span.
pub fn remember(keys_and_values: Tensor<2>, cache_layer: usize, step: &Step) {
    let layer = &step.cache.layers[cache_layer];
    let (shape, [rows, width]) = (&layer.shape, keys_and_values.dims());
    assert_eq!((Some(rows), width), (shape.source, 2 * shape.widths().1), "the source has another shape");
    let [span @ Span { start: 0, .. }] = &step.batch.spans[..] else {
        panic!("the step must be one new sequence")
    };
    match &mut *layer.storage.borrow_mut() {
        Storage::Plain(cache) => {
            let fresh = keys_and_values.reshape([rows, 2 * shape.key_value_heads, shape.head_dim]);
            cache.store(0, &layer.pages(span), fresh);
        }
        Storage::Cpu(cache) => {
            // Burn's own `as_slice` visits every value.
            let values = keys_and_values.into_data().convert::<f32>();
            cache.remember(bytemuck::cast_slice(values.as_bytes()), &layer.pages(span));
        }
        #[cfg(feature = "gpu")]
        Storage::Gpu(cache) => {
            // SAFETY: the span starts at 0, and a replay of this step changes only its source.
            unsafe { cache.remember(&crate::buffer_of(keys_and_values), step.table(layer.stage)) };
        }
    }
}

pub fn fork(layer: &Layer, step: &Step) {
    let copies = step.batch.spans.iter().filter_map(|span| Some((span.fork?, span.pages[span.start / PAGE])));
    match &mut *layer.storage.borrow_mut() {
        Storage::Plain(cache) => copies.for_each(|(from, to)| cache.copy_page(from, to)),
        Storage::Cpu(cache) => copies.for_each(|(from, to)| cache.copy_page(from, to)),
        #[cfg(feature = "gpu")]
        Storage::Gpu(cache) => cache.fork(step.table(layer.stage)),
    }
}

//! Attention with heads of 128, with its rotary positions and its write to the cache.

use std::rc::Rc;

use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, module};
use portfire_nn::{AttentionShape, Cache, Capacity, DeviceMap, HotKernel, Placement, Rows, StateShapes, ops};
use portfire_sched::{Batch, PAGE, Span, Token};

use crate::{Calls, Workload, noise};

const HEADS: usize = 32;
const DIM: usize = 128;

/// Each of `sequences` ends with `tokens` new ones, and then has `keys`.
struct Attention {
    key_value_heads: usize,
    sequences: usize,
    tokens: usize,
    keys: usize,
}

pub fn all() -> Vec<Box<dyn Workload>> {
    let shapes =
        [(32, 1, 4096, 4096), (32, 1, 512, 512), (8, 1, 1, 32_768), (8, 32, 1, 4096), (32, 1, 1, 64)];
    shapes
        .map(|(key_value_heads, sequences, tokens, keys)| {
            Box::new(Attention { key_value_heads, sequences, tokens, keys }) as _
        })
        .into()
}

impl Attention {
    fn span(&self, sequence: usize, start: usize, end: usize) -> Span {
        let pages = (0..end.div_ceil(PAGE)).map(|page| (sequence * self.keys / PAGE + page) as u32).collect();
        Span { start, tokens: vec![Token::Known(0); end - start], pages, ..Span::filler(0) }
    }
}

impl Workload for Attention {
    fn name(&self) -> String {
        let Self { key_value_heads, sequences, tokens, keys } = self;
        let test = if *tokens == 1 { "Decode" } else { "Causal" };
        format!("{test} attention, {HEADS}/{key_value_heads} heads, {sequences} × {keys} keys")
    }

    fn bytes_and_operations(&self) -> (f64, f64) {
        let pairs = self.sequences * self.tokens * (2 * self.keys - self.tokens + 1) / 2;
        (
            (self.sequences * self.keys * self.key_value_heads * DIM * 4) as f64,
            (4 * pairs * HEADS * DIM) as f64,
        )
    }

    fn prepare(&self, placement: &Placement, copies: usize) -> Calls {
        const CHUNK: usize = 1024;
        let mut shape = AttentionShape::new(HEADS, self.key_value_heads, DIM);
        shape.rotary.frequencies = (0..DIM / 2).map(|i| 1e4f64.powf(-2.0 * i as f64 / DIM as f64)).collect();
        let capacity = Capacity {
            sequences: self.sequences,
            context: self.keys,
            step_tokens: self.keys,
            ..Capacity::default()
        };
        let shapes = StateShapes { attention: vec![shape; copies], ..StateShapes::default() };
        let cache = Rc::new(Cache::new(DeviceMap::on(placement), &shapes, capacity));
        let calls = |spans: Vec<Span>| {
            let batch = Batch { spans };
            let joined = noise(batch.rows(), (HEADS + 2 * self.key_value_heads) * DIM, &placement.device);
            let (_, step) = cache.inputs(&batch, Rows::All);
            move || {
                (0..copies)
                    .map(|layer| ops::attend(joined.clone(), None, layer, &step))
                    .reduce(|first, _| first)
                    .expect("there is a copy")
            }
        };
        let depth = self.keys - self.tokens;
        for sequence in 0..self.sequences {
            for start in (0..depth).step_by(CHUNK) {
                calls(vec![self.span(sequence, start, depth.min(start + CHUNK))])();
            }
        }
        Box::new(calls((0..self.sequences).map(|sequence| self.span(sequence, depth, self.keys)).collect()))
    }

    /// Burn's has no grouped heads: a group's queries go in as rows, which is right for decode.
    fn built_in(&self, device: &Device) -> Calls {
        let (sequences, heads) = (self.sequences, self.key_value_heads);
        let [queries, keys] = [self.tokens * HEADS / heads, self.keys].map(|rows| {
            noise(sequences * heads * rows, DIM, device)
                .cast(DType::F16)
                .reshape([sequences, heads, rows, DIM])
        });
        let options = AttentionModuleOptions { is_causal: self.tokens > 1, ..Default::default() };
        Box::new(move || {
            module::attention(queries.clone(), keys.clone(), keys.clone(), None, None, options).flatten(0, 2)
        })
    }

    fn kernel(&self) -> HotKernel {
        if self.tokens == 1 { HotKernel::DecodeAttention } else { HotKernel::PrefillAttention }
    }
}

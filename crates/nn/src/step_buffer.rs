//! Everything that changes between steps, in one buffer on the card. A graph recorded over the buffer
//! serves any later batch of the same shape, for the price of one small upload.

use std::rc::Rc;

use burn::tensor::{Bytes, DType, Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;
use portfire_kernels::{Gpu, NO_FORK, SPAN_WORDS};
use portfire_sched::{Batch, PAGE};

use crate::step::{ids, last_rows, positions};
use crate::{Cache, Placement, Rows, Step};

const _: () = assert!(PAGE == portfire_kernels::PAGE);

/// In words. Vulkan may demand 256 bytes of the start of a binding.
const ALIGNMENT: usize = 64;

#[derive(Clone, Copy)]
enum Section {
    Ids,
    Positions,
    LastRows,
    Sampling,
    /// Last, since its length varies: see `portfire_kernels::Batch`.
    Table,
}

#[derive(Clone)]
pub struct StepBuffer {
    gpu: Gpu,
    /// Lends its device to the tensors that are made over the buffer.
    template: CubeTensor,
    cache: Rc<Cache>,
    words: Handle,
    starts: [usize; 5],
    /// The batch that gave the buffer its shape.
    first: Rc<Batch>,
}

impl StepBuffer {
    /// A buffer that holds `batch`, with room for each sequence to list a whole context's pages.
    pub fn new(placement: &Placement, gpu: &Gpu, cache: &Rc<Cache>, batch: &Batch) -> Self {
        let max_pages = cache.capacity.context.div_ceil(PAGE);
        let mut starts = [0; 5];
        for (index, section) in sections(batch, 0)[..4].iter().enumerate() {
            starts[index + 1] = (starts[index] + section.len()).next_multiple_of(ALIGNMENT);
        }
        let size = starts[Section::Table as usize] + batch.spans.len() * (SPAN_WORDS + max_pages);
        let template = primitive(Tensor::<1>::empty([1], &placement.device));
        let (words, first) = (gpu.client.empty(4 * size), Rc::new(batch.clone()));
        let buffer = Self { gpu: gpu.clone(), template, cache: cache.clone(), words, starts, first };
        buffer.write(batch);
        buffer
    }

    /// Replaces the content, after the work that is already queued has read it.
    pub fn write(&self, batch: &Batch) {
        let mut pairs = batch.spans.iter().zip(&self.first.spans);
        assert!(
            batch.spans.len() == self.first.spans.len()
                && pairs.all(|(a, b)| a.tokens.len() == b.tokens.len())
        );
        let (capacity, has_rings) = (self.cache.capacity, self.cache.limits().ring_window.is_some());
        for span in &batch.spans {
            let has_room = span.ring.map_or(span.end() <= PAGE, |ring| (ring as usize) < capacity.sequences);
            assert!(has_room || !has_rings, "a sequence lacks a ring");
            assert!((span.source as usize) < capacity.sources.max(1), "a source is outside the cache");
            assert!(span.end() <= span.pages.len() * PAGE, "a sequence lacks pages");
            assert!(
                span.pages.iter().chain(&span.fork).all(|&page| page as usize <= capacity.scratch_page()),
                "a page is outside the cache"
            );
        }
        let mut words = Vec::new();
        for (section, start) in sections(batch, capacity.sequences).into_iter().zip(self.starts) {
            words.resize(start, 0);
            words.extend(section);
        }
        assert!(4 * words.len() as u64 <= self.words.size_in_used(), "the pages outgrew the step's buffer");
        self.gpu.client.write(&self.words, Bytes::from_elems(words));
    }

    pub fn step(&self, rows: Rows) -> Step {
        let (sequences, tokens) = (self.first.spans.len(), self.first.rows());
        let longest = self.first.spans.iter().map(|span| span.tokens.len()).max().unwrap_or(0);
        // SAFETY: `write` lets in only batches of this shape, whose pages and rings suffice and lie in the cache.
        let table =
            unsafe { portfire_kernels::Batch::new(self.section(Section::Table), sequences, tokens, longest) };
        Step {
            batch: self.first.clone(),
            cache: self.cache.clone(),
            positions: self.ints(self.section(Section::Positions), tokens),
            sampled: rows
                .are_some_of(&self.first)
                .then(|| self.ints(self.section(Section::LastRows), sequences)),
            tables: vec![Some(table)],
        }
    }

    /// The step's tokens. Those that the host has yet to see come from `drawn`.
    pub fn tokens(&self, drawn: &Handle) -> Tensor<1, Int> {
        let (count, spans) = (self.first.rows(), drawn.size_in_used() as usize / 4);
        self.ints(portfire_kernels::feed(&self.gpu, &self.section(Section::Ids), count, drawn, spans), count)
    }

    pub(crate) fn known_tokens(&self) -> Tensor<1, Int> {
        self.ints(self.section(Section::Ids), self.first.rows())
    }

    /// Draws a token for each sequence into `drawn`.
    pub fn draw(&self, logits: &Handle, vocabulary: usize, drawn: &Handle) {
        let settings = self.section(Section::Sampling);
        portfire_kernels::sample(&self.gpu, logits, self.first.spans.len(), vocabulary, &settings, drawn);
    }

    fn section(&self, section: Section) -> Handle {
        self.words.clone().offset_start(4 * self.starts[section as usize] as u64)
    }

    fn ints(&self, handle: Handle, count: usize) -> Tensor<1, Int> {
        let (client, device) = (self.template.client.clone(), self.template.device.clone());
        Tensor::from_primitive::<CubeBackend>(CubeTensor::new_contiguous(
            client,
            device,
            [count].into(),
            handle,
            DType::I32,
        ))
    }
}

/// `scratch_ring` is for spans that have none.
fn sections(batch: &Batch, scratch_ring: usize) -> [Vec<i32>; 5] {
    let sampling = batch.spans.iter().flat_map(|span| span.sampling.words(span.end())).map(u32::cast_signed);
    let (mut table, mut pages, mut row) = (Vec::new(), Vec::new(), 0);
    for span in &batch.spans {
        let pages_at = SPAN_WORDS * batch.spans.len() + pages.len();
        let ring = span.ring.map_or(scratch_ring, |ring| ring as usize);
        let words: [usize; SPAN_WORDS] = [
            row,
            span.tokens.len(),
            span.start,
            pages_at,
            ring,
            span.is_long.into(),
            span.source as usize,
            span.fork.unwrap_or(NO_FORK) as usize,
        ];
        table.extend(words.map(|word| word as i32));
        pages.extend_from_slice(bytemuck::cast_slice(&span.pages));
        row += span.tokens.len();
    }
    [ids(batch), positions(batch), last_rows(batch), sampling.collect(), [table, pages].concat()]
}

fn primitive<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    tensor.try_into_primitive::<CubeBackend>().expect("the tensor is on a card")
}

/// A tensor's values on its card, as contiguous f32.
pub fn buffer_of(tensor: Tensor<2>) -> Handle {
    crate::ops::contiguous(&primitive(tensor.cast(DType::F32)))
}

//! Everything that changes between steps, in one buffer on the card. A graph recorded over the buffer
//! serves any later batch of the same shape, for the price of one small upload.

use std::rc::Rc;

use burn::tensor::{Bytes, DType, Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;
use portfire_kernels::{ABSENT, AXES, Gpu, SPAN_WORDS, StepShape};
use portfire_sched::{Batch, Edits, PAGE, Pass, Span};

use crate::buffer::primitive;
use crate::cache::window_pages;
use crate::step::{adapters, id, ids, output_rows, positions, states};
use crate::{Cache, Capacity, Placement, Rows, Stage, Step};

const _: () = assert!(PAGE == portfire_kernels::PAGE);

/// In words. Vulkan may demand 256 bytes of the start of a binding.
const ALIGNMENT: usize = 64;

#[derive(Clone, Copy)]
enum Section {
    Ids,
    Positions,
    OutputRows,
    Sampling,
    RowAdapters,
    OutputAdapters,
    /// These two are for a head.
    NextIds,
    States,
    /// Last, since its length varies: see `portfire_kernels::Batch`.
    Table,
}

const SECTIONS: usize = Section::Table as usize + 1;

#[derive(Clone)]
pub struct StepBuffer {
    gpu: Gpu,
    /// Lends its device to the tensors that are made over the buffer.
    template: CubeTensor,
    cache: Rc<Cache>,
    words: Handle,
    starts: [usize; SECTIONS],
    shape: BatchShape,
    /// The batch that it was made with.
    first: Rc<Batch>,
    /// Those of the model's further cards.
    others: Vec<Self>,
}

/// A graph serves every batch within one shape.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct BatchShape {
    pub step: StepShape,
    /// Rows that get logits.
    pub outputs: usize,
    /// In a head's step, the width of the state that each row goes on from.
    pub head: Option<usize>,
}

impl BatchShape {
    /// The least that holds `batch`.
    pub fn of(batch: &Batch) -> Self {
        let (rows, spans, prefills) = (batch.rows(), batch.spans.len(), !batch.is_decode());
        let decodes = batch.spans.iter().any(|span| span.tokens.len() == 1);
        let head = batch.spans.first().and_then(|span| match &span.pass {
            Pass::Model | Pass::Encoder => None,
            Pass::Chain(state) => Some(state.len()),
            Pass::Block => Some(0),
        });
        Self { step: StepShape { rows, spans, decodes, prefills }, outputs: batch.outputs(), head }
    }

    fn holds(self, batch: &Batch) -> bool {
        let (own, room) = (Self::of(batch).step, self.step);
        let has_kernels = (room.decodes || !own.decodes) && (room.prefills || !own.prefills);
        has_kernels && own.rows <= room.rows && own.spans <= room.spans && batch.outputs() <= self.outputs
    }
}

impl StepBuffer {
    /// A buffer that holds `batch`.
    pub fn new(placement: &Placement, gpu: &Gpu, cache: &Rc<Cache>, batch: &Batch) -> Self {
        Self::of_shape(placement, gpu, cache, batch, BatchShape::of(batch))
    }

    /// One on each of the model's devices, which must all be cards. It has room for any batch within `shape`.
    pub fn on_every_card(cache: &Rc<Cache>, batch: &Batch, shape: BatchShape) -> Self {
        let mut all = cache.device_map.stages.iter().map(|Stage { placement, .. }| {
            Self::of_shape(placement, placement.gpu().expect("it is a card"), cache, batch, shape)
        });
        let first = all.next().expect("a model has a device");
        Self { others: all.collect(), ..first }
    }

    fn of_shape(
        placement: &Placement,
        gpu: &Gpu,
        cache: &Rc<Cache>,
        batch: &Batch,
        shape: BatchShape,
    ) -> Self {
        let capacity = cache.capacity;
        let mut starts = [0; SECTIONS];
        for (index, section) in sections(&Batch::default(), shape, cache)[..SECTIONS - 1].iter().enumerate() {
            starts[index + 1] = (starts[index] + section.len()).next_multiple_of(ALIGNMENT);
        }
        let lists = if capacity.window.is_some() { 2 } else { 1 };
        let size = starts[Section::Table as usize]
            + if cache.has_axes() { AXES * shape.step.rows } else { 0 }
            + shape.step.spans * (SPAN_WORDS + lists * capacity.context_pages())
            + lists * capacity.source_pages;
        let template = primitive(Tensor::<1>::empty([1], &placement.device));
        let (words, first) = (gpu.client.empty(4 * size), Rc::new(batch.clone()));
        let buffer = Self {
            gpu: gpu.clone(),
            template,
            cache: cache.clone(),
            words,
            starts,
            shape,
            first,
            others: Vec::new(),
        };
        buffer.write(batch);
        buffer
    }

    /// Replaces the content, after the work that is already queued has read it.
    pub fn write(&self, batch: &Batch) {
        assert!(self.shape.holds(batch), "{:?} is not within {:?}", BatchShape::of(batch), self.shape);
        batch.spans.iter().for_each(|span| check(span, self.cache.capacity));
        let mut words = Vec::new();
        for (section, start) in sections(batch, self.shape, &self.cache).into_iter().zip(self.starts) {
            words.resize(start, 0);
            words.extend(section);
        }
        assert!(4 * words.len() as u64 <= self.words.size_in_used(), "the pages outgrew the step's buffer");
        self.gpu.client.write(&self.words, Bytes::from_elems(words));
        self.others.iter().for_each(|other| other.write(batch));
    }

    pub fn step(&self, rows: Rows) -> Step {
        let BatchShape { step: shape, outputs, head } = self.shape;
        // SAFETY: `write` lets in only batches within this shape, whose pages and slots suffice and lie in the cache.
        let table =
            |own: &Self| Some(unsafe { portfire_kernels::Batch::new(own.section(Section::Table), shape) });
        let floats = |section, shape: [usize; 2]| {
            Tensor::from_primitive::<CubeBackend>(self.over(self.section(section), shape, DType::F32))
        };
        Step {
            batch: self.first.clone(),
            cache: self.cache.clone(),
            is_decode: !shape.prefills,
            positions: self.ints(self.section(Section::Positions), shape.rows),
            sampled: (rows == Rows::Last && shape.prefills)
                .then(|| self.ints(self.section(Section::OutputRows), outputs)),
            adapters: [
                floats(Section::RowAdapters, [shape.rows, 1]),
                floats(Section::OutputAdapters, [outputs, 1]),
            ],
            tapped: Default::default(),
            is_unsampled: false,
            states: head.filter(|&width| width > 0).map(|width| floats(Section::States, [shape.rows, width])),
            tables: [self].into_iter().chain(&self.others).map(table).collect(),
        }
    }

    /// The step's tokens. Those that the host has yet to see come from `sampled`.
    pub fn tokens(&self, sampled: &Handle) -> Tensor<1, Int> {
        self.fed(Section::Ids, sampled)
    }

    /// The token after each, once this step has `sampled` its own. Only for a model with a head.
    pub fn next_tokens(&self, sampled: &Handle) -> Tensor<1, Int> {
        assert!(!self.cache.taps.is_empty(), "a head must tap a layer");
        self.fed(Section::NextIds, sampled)
    }

    fn fed(&self, ids: Section, sampled: &Handle) -> Tensor<1, Int> {
        let (count, outputs) = (self.shape.step.rows, sampled.size_in_used() as usize / 4);
        self.ints(portfire_kernels::feed(&self.gpu, &self.section(ids), count, sampled, outputs), count)
    }

    pub(crate) fn known_tokens(&self) -> Tensor<1, Int> {
        self.ints(self.section(Section::Ids), self.shape.step.rows)
    }

    /// Samples a token for each output into `sampled`.
    pub fn sample(&self, logits: &Handle, vocabulary: usize, sampled: &Handle) {
        let settings = self.section(Section::Sampling);
        portfire_kernels::sample(&self.gpu, logits, self.shape.outputs, vocabulary, &settings, sampled);
    }

    /// Changes some outputs' logits, for them to be sampled again.
    pub fn edit(&self, logits: &Handle, vocabulary: usize, edits: &[(usize, Edits)]) {
        portfire_kernels::edit(&self.gpu, logits, [self.shape.outputs, vocabulary], edits);
    }

    fn section(&self, section: Section) -> Handle {
        self.words.clone().offset_start(4 * self.starts[section as usize] as u64)
    }

    fn ints(&self, handle: Handle, count: usize) -> Tensor<1, Int> {
        Tensor::from_primitive::<CubeBackend>(self.over(handle, [count], DType::I32))
    }

    fn over<const D: usize>(&self, handle: Handle, shape: [usize; D], dtype: DType) -> CubeTensor {
        let (client, device) = (self.template.client.clone(), self.template.device.clone());
        CubeTensor::new_contiguous(client, device, shape.into(), handle, dtype)
    }
}

/// Kernels trust all of this.
fn check(span: &Span, capacity: Capacity) {
    let source = span.source.pages();
    assert!(
        !source.is_empty() && source.end as usize <= capacity.source_pages.max(1),
        "a source is outside the cache"
    );
    assert!(span.end() <= span.pages.len() * PAGE, "a sequence lacks pages");
    if matches!(span.pass, Pass::Encoder) {
        let is_whole = (span.start, span.tokens.len()) == (0, span.source.length as usize);
        return assert!(is_whole && source.eq(span.pages.iter().copied()), "an encoder takes a whole source");
    }
    let within = |number: &u32, scratch: usize| *number as usize <= scratch;
    let (last_page, last_slot) = (capacity.scratch_page(), capacity.scratch_slot());
    assert!(
        span.pages.iter().chain(&span.fork).all(|page| within(page, last_page)),
        "a page is outside the cache"
    );
    let mut slots = span.slots.iter().flat_map(|slots| slots.from.iter().chain([&slots.to]));
    assert!(slots.all(|slot| within(slot, last_slot)), "a slot is outside the cache");
    if let Some((pool, pages)) = capacity.window_pool().zip(span.window.as_ref()) {
        assert!(span.end() <= pages.len() * PAGE, "a sequence lacks pages for its window");
        assert!(pages.iter().flatten().all(|page| within(page, pool.pages)), "a page is outside the cache");
    }
}

/// Rows and spans that `batch` lacks are filled in with ones that belong to no sequence. In a decode step each row is
/// a span, so those have the scratch page.
fn sections(batch: &Batch, shape: BatchShape, cache: &Cache) -> [Vec<i32>; SECTIONS] {
    let (BatchShape { step: shape, outputs, head }, capacity) = (shape, cache.capacity);
    let empty = Span { tokens: Vec::new(), pages: Vec::new(), window: None, ..Span::filler(0) };
    let filler = Span::filler(capacity.scratch_page() as u32);
    let spans = batch
        .spans
        .iter()
        .chain(std::iter::repeat(if shape.prefills { &empty } else { &filler }))
        .take(shape.spans);
    let (mut table, mut pages, mut row) = (Vec::new(), Vec::new(), 0);
    let has_axes = cache.has_axes();
    for span in spans {
        if has_axes {
            pages.extend((0..span.tokens.len()).flat_map(|token| span.place(token)));
        }
        let pages_at = SPAN_WORDS * shape.spans + pages.len();
        let words: [u32; SPAN_WORDS] = [
            row as u32,
            span.tokens.len() as u32,
            span.start as u32,
            pages_at as u32,
            (pages_at + span.pages.len()) as u32,
            span.is_long.into(),
            span.source.first_page,
            span.source.length,
            span.fork.unwrap_or(ABSENT),
            span.slots.and_then(|slots| slots.from).unwrap_or(ABSENT),
            span.slots.map_or(capacity.scratch_slot() as u32, |slots| slots.to),
            span.last_grid.map_or(ABSENT, |start| start as u32),
        ];
        table.extend(words);
        pages.extend_from_slice(&span.pages);
        if let Some(pool) = capacity.window_pool() {
            pages.append(&mut window_pages(span, pool));
        }
        row += span.tokens.len();
    }
    table.append(&mut pages);
    let filled = |mut words: Vec<i32>, length| {
        words.resize(length, 0);
        words
    };
    let settings =
        batch.spans.iter().flat_map(|span| span.sampled_positions().map(|at| span.sampling.words(at)));
    let sampling = settings.chain(std::iter::repeat(empty.sampling.words(0))).take(outputs).flatten();
    let [of_rows, of_outputs] = adapters(batch).map(bytemuck::cast_vec);
    let next =
        (!cache.taps.is_empty()).then(|| filled(batch.next_tokens().iter().map(id).collect(), shape.rows));
    [
        filled(ids(batch), shape.rows),
        filled(positions(batch), shape.rows),
        filled(output_rows(batch), outputs),
        bytemuck::cast_vec(sampling.collect()),
        filled(of_rows, shape.rows),
        filled(of_outputs, outputs),
        next.unwrap_or_default(),
        filled(bytemuck::cast_vec(states(batch)), shape.rows * head.unwrap_or(0)),
        bytemuck::cast_vec(table),
    ]
}

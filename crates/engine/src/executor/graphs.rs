//! Which steps share a graph, and when one is worth recording.

use std::collections::HashMap;

use portfire_nn::{BatchShape, Capacity, StepShape};
use portfire_sched::{Batch, MAX_CHECKED};

/// Recording runs a step four times, so a shape of prompt is first run eagerly this often.
const PATIENCE: usize = 8;
/// Up to this many, spans cost the output layer no more than a few do.
const CHEAP_SPANS: usize = 32;

pub struct Graphs<G> {
    recorded: HashMap<BatchShape, G>,
    /// How often each shape has come without a graph.
    seen: HashMap<BatchShape, usize>,
    pub patience: usize,
    /// Bytes that the graphs of prompts may still take. `None` if no span of several tokens can be recorded.
    pub room: Option<u64>,
    capacity: Capacity,
    /// Tokens in a tile of a large product.
    tile: usize,
}

/// Whether it is a step of replies, with or without guesses. Those are small, and recur.
fn is_brief(bucket: BatchShape) -> bool {
    !bucket.step.prefills || bucket.outputs == bucket.step.rows && bucket.outputs <= MAX_CHECKED
}

impl<G> Graphs<G> {
    pub fn new(capacity: Capacity, tile: usize, room: Option<u64>) -> Self {
        Self { recorded: HashMap::new(), seen: HashMap::new(), patience: PATIENCE, room, capacity, tile }
    }

    /// The shape of the graph that serves a batch.
    pub fn bucket(&self, batch: &Batch) -> BatchShape {
        let own = BatchShape::of(batch);
        let is_reply = batch.spans.iter().all(|span| span.is_speculative || span.tokens.len() == 1);
        if !own.step.prefills || !is_reply || own.step.rows > MAX_CHECKED {
            let step = self.step_bucket(own.step);
            return BatchShape { step, outputs: step.spans.max(own.outputs.next_power_of_two()), ..own };
        }
        let (rows, is_alone) = (own.step.rows.next_power_of_two(), own.step.spans == 1);
        let step =
            StepShape { rows, spans: if is_alone { 1 } else { rows }, decodes: !is_alone, prefills: true };
        BatchShape { step, outputs: rows, ..own }
    }

    /// Its extra rows fill tiles that would be computed anyway.
    fn step_bucket(&self, step: StepShape) -> StepShape {
        let spans = step.spans.next_power_of_two();
        if !step.prefills {
            return StepShape { rows: spans, spans, decodes: true, prefills: false };
        }
        // Half tiles at first, where a whole one more would be a large part of the step.
        let tile = if step.rows <= 2 * self.tile { self.tile / 2 } else { self.tile }.max(64);
        let rows =
            if step.rows <= tile { step.rows.next_power_of_two() } else { step.rows.next_multiple_of(tile) };
        let many = CHEAP_SPANS.min(self.capacity.sequences.next_power_of_two());
        StepShape {
            rows: rows.min(self.capacity.step_tokens.max(step.rows)),
            spans: if spans == 1 { 1 } else { spans.max(many) },
            decodes: spans > 1,
            prefills: true,
        }
    }

    pub fn is_new(&self, bucket: BatchShape) -> bool {
        !self.seen.contains_key(&bucket)
    }

    /// Notes a step of this bucket, and says whether to record it now.
    pub fn is_due(&mut self, bucket: BatchShape) -> bool {
        if self.recorded.contains_key(&bucket) {
            return false;
        }
        let seen = self.seen.entry(bucket).or_default();
        *seen += 1;
        let has_room = |room| is_brief(bucket) || room > 0 && *seen > self.patience;
        !bucket.step.prefills || self.room.is_some_and(has_room)
    }

    pub fn insert(&mut self, bucket: BatchShape, graph: G, bytes: u64) {
        self.room = self.room.map(|room| room.saturating_sub(if is_brief(bucket) { 0 } else { bytes }));
        self.recorded.insert(bucket, graph);
    }

    pub fn get(&self, batch: &Batch) -> Option<&G> {
        self.recorded.get(&self.bucket(batch))
    }

    pub fn clear(&mut self) {
        self.recorded.clear();
    }
}

#[cfg(test)]
mod tests {
    use portfire_sched::Span;

    use super::*;

    fn graphs(room: u64) -> Graphs<()> {
        Graphs::new(Capacity { sequences: 48, step_tokens: 500, ..Capacity::default() }, 128, Some(room))
    }

    #[test]
    fn a_few_buckets_hold_every_step() {
        let steps = (1..=48).flat_map(|spans| (spans + 1..=500).map(move |rows| (rows, spans)));
        let bucket = |(rows, spans)| {
            let bucket = graphs(0).step_bucket(StepShape { rows, spans, decodes: spans > 1, prefills: true });
            assert!((rows..rows + 128).contains(&bucket.rows) && bucket.rows <= 500 && bucket.spans >= spans);
            bucket
        };
        assert_eq!(steps.map(bucket).collect::<std::collections::HashSet<_>>().len(), 11 + 10 + 6);
    }

    #[test]
    fn a_prompt_is_recorded_once_it_recurs_and_while_there_is_room() {
        let (mut graphs, shape) =
            (graphs(10), |rows| BatchShape::of(&Batch { spans: vec![Span::alone(0, &vec![0; rows])] }));
        assert_eq!((0..20).position(|_| graphs.is_due(shape(16))), Some(PATIENCE));
        graphs.insert(shape(16), (), 10);
        assert!((0..20).all(|_| !graphs.is_due(shape(16)) && !graphs.is_due(shape(32))));
        assert!(graphs.is_due(shape(1)));
    }

    #[test]
    fn steps_that_check_guesses_share_nine_graphs_and_do_not_wait() {
        let (mut graphs, mut buckets) = (graphs(0), std::collections::HashSet::new());
        for (others, rows) in (0..31).flat_map(|others| (2..=32 - others).map(move |rows| (others, rows))) {
            let mut spans = vec![Span::filler(0); others];
            spans.push(Span { samples: rows, is_speculative: true, ..Span::alone(0, &vec![0; rows]) });
            let bucket = graphs.bucket(&Batch { spans });
            assert!(graphs.is_due(bucket) && bucket.outputs >= others + rows);
            buckets.insert(bucket);
        }
        assert_eq!(buckets.len(), 9);
    }
}

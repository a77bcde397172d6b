//! Which steps share a graph, and when one is worth recording.

use std::collections::HashMap;

use portfire_nn::{Capacity, StepShape};

/// Recording runs a step four times, so a shape of prompt is first run eagerly this often.
const PATIENCE: usize = 8;
/// Up to this many, spans cost the output layer no more than a few do.
const CHEAP_SPANS: usize = 32;

pub struct Graphs<G> {
    recorded: HashMap<StepShape, G>,
    /// How often each shape has come without a graph.
    seen: HashMap<StepShape, usize>,
    pub patience: usize,
    /// Bytes that the graphs of prompts may still take.
    pub room: u64,
    capacity: Capacity,
    /// Tokens in a tile of a large product.
    tile: usize,
}

impl<G> Graphs<G> {
    pub fn new(capacity: Capacity, tile: usize, room: u64) -> Self {
        Self { recorded: HashMap::new(), seen: HashMap::new(), patience: PATIENCE, room, capacity, tile }
    }

    /// The shape of the graph that serves a step. Its extra rows fill tiles that would be computed anyway.
    pub fn bucket(&self, step: StepShape) -> StepShape {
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

    pub fn is_new(&self, bucket: StepShape) -> bool {
        !self.seen.contains_key(&bucket)
    }

    /// Notes a step of this bucket, and says whether to record it now.
    pub fn is_due(&mut self, bucket: StepShape) -> bool {
        if self.recorded.contains_key(&bucket) {
            return false;
        }
        let seen = self.seen.entry(bucket).or_default();
        *seen += 1;
        !bucket.prefills || (self.room > 0 && *seen > self.patience)
    }

    pub fn insert(&mut self, bucket: StepShape, graph: G, bytes: u64) {
        self.room = self.room.saturating_sub(if bucket.prefills { bytes } else { 0 });
        self.recorded.insert(bucket, graph);
    }

    pub fn get(&mut self, bucket: StepShape) -> Option<&mut G> {
        self.recorded.get_mut(&bucket)
    }

    pub fn clear(&mut self) {
        self.recorded.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graphs(room: u64) -> Graphs<()> {
        Graphs::new(Capacity { sequences: 48, step_tokens: 500, ..Capacity::default() }, 128, room)
    }

    #[test]
    fn a_few_buckets_hold_every_step() {
        let steps = (1..=48).flat_map(|spans| (spans + 1..=500).map(move |rows| (rows, spans)));
        let bucket = |(rows, spans)| {
            let bucket = graphs(0).bucket(StepShape { rows, spans, decodes: spans > 1, prefills: true });
            assert!((rows..rows + 128).contains(&bucket.rows) && bucket.rows <= 500 && bucket.spans >= spans);
            bucket
        };
        assert_eq!(steps.map(bucket).collect::<std::collections::HashSet<_>>().len(), 11 + 10 + 6);
    }

    #[test]
    fn a_prompt_is_recorded_once_it_recurs_and_while_there_is_room() {
        let (mut graphs, shape) =
            (graphs(10), |rows| StepShape { rows, spans: 1, decodes: rows == 1, prefills: rows > 1 });
        assert_eq!((0..20).position(|_| graphs.is_due(shape(16))), Some(PATIENCE));
        graphs.insert(shape(16), (), 10);
        assert!((0..20).all(|_| !graphs.is_due(shape(16)) && !graphs.is_due(shape(32))));
        assert!(graphs.is_due(shape(1)));
    }
}

//! Mixtures of experts. The choice of experts never leaves the card, so a step can be one graph.

mod errands;
mod fetch;
mod group;
mod heads;
mod lru;
mod route;

use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_core::Activation;
use portfire_layout::{ExpertForm, StoredExpert};

use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::linear::gather::GatherLaunch;
pub use crate::linear::gather::NO_SLOT;
use crate::linear::output::{Destination, Output};
use crate::linear::picks::{PicksLaunch, Uses};
use crate::linear::resident::{self, Matrices};
use crate::linear::{MAX_PART_BYTES, Part, encode, halves, tiled, vector};
use crate::target::Target;
use crate::vendor::follow_previous;
use crate::{Addends, Input, Transform};
pub use errands::{Desk, Errand};
pub use fetch::fetch;
pub use heads::HeadMatrices;
pub use lru::{Demand, Lru, Placed};
pub use route::Routes;

/// Slots on the card, each for one expert.
pub struct ExpertPool {
    gpu: Gpu,
    form: ExpertForm,
    /// One for each of the form's pieces.
    parts: Vec<Part>,
}

impl ExpertPool {
    pub fn new(gpu: &Gpu, form: ExpertForm, slots: usize) -> Self {
        assert!(slots <= Self::max_slots(gpu, form));
        let parts = form.pieces().into_iter().map(|piece| Part {
            bytes: gpu.client.empty(slots * piece.bytes()),
            layout: piece.layout,
            first: if piece.matrices.start == 1 { form.inner } else { 0 },
            rows: piece.rows,
            matrices: slots,
        });
        Self { gpu: gpu.clone(), form, parts: parts.collect() }
    }

    /// The most that one allocation, and a 32-bit index, can hold.
    pub fn max_slots(gpu: &Gpu, form: ExpertForm) -> usize {
        let largest = form.pieces().iter().map(|piece| piece.bytes()).max().unwrap_or(1);
        gpu.allocation_limit().min(u32::MAX as usize) / largest
    }

    pub fn slots(&self) -> usize {
        self.parts[0].matrices
    }

    /// Reads `experts` from their files into the slots from `first` on.
    pub fn upload(&self, experts: &[StoredExpert], first: usize) -> portfire_core::Result<()> {
        assert!(first + experts.len() <= self.slots(), "the experts overflow their pool");
        for (piece, part) in self.form.pieces().iter().zip(&self.parts) {
            let batch = (MAX_PART_BYTES / piece.bytes()).max(1);
            for (slot, experts) in (first..).step_by(batch).zip(experts.chunks(batch)) {
                let mut bytes = vec![0; experts.len() * piece.bytes()];
                piece.fill(experts, &mut bytes)?;
                // Under Vulkan a write spoils whatever of its handle it does not cover.
                let [before, after] =
                    [slot, self.slots() - slot - experts.len()].map(|slots| (slots * piece.bytes()) as u64);
                let slots = part.bytes.clone().offset_start(before).offset_end(after);
                self.gpu.client.write(&slots, Bytes::from_bytes_vec(bytes));
            }
        }
        Ok(())
    }

    /// `residual` plus the weighted outputs of those of each token's experts that have a slot. They must have
    /// been `placed` for this pool. `biases` are those of the gate and up projections together, and of the down one.
    pub fn mix(
        &self,
        input: Input,
        routes: &Routes,
        placed: &Placed,
        activation: Activation,
        biases: Option<&[Handle; 2]>,
        residual: Option<&Handle>,
    ) -> Handle {
        let (gpu, ExpertForm { width, inner, .. }, picks) = (&self.gpu, self.form, routes.count());
        assert!((input.tokens, input.width) == (routes.tokens, width), "the input has another shape");
        assert!(placed.experts == routes.routing.experts && placed.capacity <= self.slots());
        let values = gpu.floats(input.tokens * width);
        let addends = Addends { bias: None, residual };
        let out = Destination { addends, ..Destination::whole(&values, input.tokens, width) };
        if self.mix_few(input, routes, placed, activation, biases, out).is_some() {
            return values;
        }

        let (down, up) = self.parts.split_last().expect("an expert has pieces");
        let joined = matmul(gpu, up, input, routes, placed, biases.map(|both| &both[0]));
        let transform = Transform::Gate(activation);
        let gated = Input { values: &joined, tokens: picks, width: inner, transform };
        let outputs =
            matmul(gpu, std::slice::from_ref(down), gated, routes, placed, biases.map(|both| &both[1]));
        // SAFETY: there is a cube row for each token, units past `width` do nothing, and `Routes` and `Placed`
        // vouch for their experts.
        unsafe {
            launch!(
                gpu,
                weigh_outputs,
                cubes(input.tokens, width.div_ceil(UNITS), 1),
                units(UNITS),
                slice::<f32>(&outputs, picks * width),
                slice::<u32>(&routes.experts, picks),
                slice::<f32>(&routes.weights, picks),
                placed.argument(),
                out.argument(),
                width,
                routes.routing.active,
                gpu.target
            )
        };
        values
    }

    /// The same in two kernels, if the resident product can take these tokens and experts.
    fn mix_few(
        &self,
        input: Input,
        routes: &Routes,
        placed: &Placed,
        activation: Activation,
        biases: Option<&[Handle; 2]>,
        out: Destination,
    ) -> Option<()> {
        let (gpu, inner, count, active) = (&self.gpu, self.form.inner, routes.count(), routes.routing.active);
        let [up, down] = self.parts.as_array().filter(|_| input.tokens <= gpu.tuning.vector_tokens)?;
        let tiles =
            [resident::tile_for(gpu, up.layout, 1, 1)?, resident::tile_for(gpu, down.layout, 1, active)?];
        let picked = |part: &Part, side: usize, uses| {
            let bias = biases.map(|both| slice::<f32>(&both[side], part.rows * placed.experts));
            let (experts, weights) =
                (slice::<u32>(&routes.experts, count), slice::<f32>(&routes.weights, count));
            let picks =
                PicksLaunch::new(experts, weights, placed.argument(), bias.into(), biases.is_some(), uses);
            Matrices::Picked(picks.into(), uses)
        };
        let values = &gpu.floats(count * inner);
        let between = Destination { gate: Some(activation), ..Destination::whole(values, count, inner) };
        resident::launch(gpu, tiles[0], up, input, picked(up, 0, Uses::Apart(active)), between);
        let gated = Input { values, tokens: count, width: inner, transform: Transform::None };
        resident::launch(gpu, tiles[1], down, gated, picked(down, 1, Uses::Summed(active)), out);
        Some(())
    }
}

/// A row for each pick. The input has one for each token, or for each pick; the bias, for each expert.
fn matmul(
    gpu: &Gpu,
    parts: &[Part],
    input: Input,
    routes: &Routes,
    placed: &Placed,
    bias: Option<&Handle>,
) -> Handle {
    let (picks, rows) = (routes.count(), parts.iter().map(|part| part.rows).sum());
    assert!(bias.is_none_or(|bias| bias.size_in_used() as usize >= 4 * rows * placed.experts));
    let (values, share) = (gpu.floats(picks * rows), (picks / input.tokens) as u32);
    let (addends, bias_rows) = (Addends { bias, residual: None }, bias.map(|_| &routes.experts));
    for part in parts {
        let out =
            Destination { first: part.first, addends, bias_rows, ..Destination::whole(&values, picks, rows) };
        let gather = |list| GatherLaunch::new(list, placed.argument(), share);
        if let Some(groups) = &routes.groups {
            let x = halves::launch(gpu, input, 0, halves::Order::Rows);
            let (out, gather) = (Destination { factors: Some(&x.factors), ..out }, gather(groups.argument()));
            tiled::launch_gathered(gpu, part, &x.values, input.tokens, gather, groups.tiling, out);
        } else {
            let x = encode::launch(gpu, input, vector::encoding(part.layout), 0);
            vector::launch_gathered(
                gpu,
                part,
                &x,
                input.tokens,
                gather(slice::<u32>(&routes.experts, picks)),
                out,
            );
        }
    }
    values
}

const UNITS: usize = 256;

#[cube(launch_unchecked, create_dummy_kernel)]
fn weigh_outputs(
    outputs: &[f32],
    experts: &[u32],
    weights: &[f32],
    slots: &[u32],
    out: &mut Output,
    #[comptime] width: usize,
    #[comptime] active: usize,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let (token, column) = (CUBE_POS_X as usize, CUBE_POS_Y as usize * UNITS + UNIT_POS as usize);
    if column < width {
        let mut sum = out.addend(token, column);
        #[unroll(active <= 16)]
        for i in 0..active {
            let pick = token * active + i;
            let weighted = weights[pick] * outputs[pick * width + column];
            sum += select(slots[experts[pick] as usize] == NO_SLOT, 0.0, weighted);
        }
        out.store(token, column, sum);
    }
}

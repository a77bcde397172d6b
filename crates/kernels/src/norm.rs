//! RMSNorm of several runs of each row's columns, in one launch.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::team::{Fold, across_cube};
use crate::vendor::follow_previous;

const UNITS: usize = 512;

/// The columns of one norm, which follow those of the one before.
#[derive(Clone, Copy)]
pub struct NormedRun<'a> {
    pub weight: &'a Handle,
    pub width: usize,
    pub epsilon: f32,
}

/// `x` has `rows` rows of `width`. The columns after the last run are copied.
pub fn norm_runs(gpu: &Gpu, x: &Handle, [rows, width]: [usize; 2], runs: &[NormedRun]) -> Handle {
    let widths: Vec<usize> = runs.iter().map(|run| run.width).collect();
    assert!(widths.iter().sum::<usize>() <= width, "the norms are wider than the rows");
    let (out, mut weights, mut epsilons) = (gpu.floats(rows * width), SequenceArg::new(), SequenceArg::new());
    for run in runs {
        weights.push(slice::<f32>(run.weight, run.width));
        epsilons.push(run.epsilon);
    }
    let [from, to] = [x, &out].map(|values| slice::<f32>(values, rows * width));
    let (grid, cube) = (cubes(rows, runs.len() + 1, 1), units(UNITS));
    // SAFETY: each cube keeps to its own run of its own row.
    unsafe { launch!(gpu, norm_run, grid, cube, from, weights, epsilons, to, widths, width, gpu.target) };
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn norm_run(
    x: &[f32],
    weights: &Sequence<Box<[f32]>>,
    epsilons: &Sequence<f32>,
    out: &mut [f32],
    #[comptime] widths: Vec<usize>,
    #[comptime] width: usize,
    #[comptime] target: Target,
) {
    follow_previous(target);
    let team = comptime!(target.team);
    let (row, unit, count) = (CUBE_POS_X as usize * width, UNIT_POS as usize, comptime!(widths.len()));
    #[unroll]
    for run in 0..count {
        if CUBE_POS_Y as usize == run {
            let (first, length) = comptime!((widths[..run].iter().sum::<usize>(), widths[run]));
            normalize(x, weights.index(run), *epsilons.index(run), out, row + first, length, team);
        }
    }
    if CUBE_POS_Y as usize == count {
        let first = comptime!(widths.iter().sum::<usize>());
        #[unroll]
        for i in 0..comptime!((width - first).div_ceil(UNITS)) {
            let at = comptime!(first + i * UNITS) + unit;
            if at < width {
                out[row + at] = x[row + at];
            }
        }
    }
}

#[cube]
fn normalize(
    x: &[f32],
    weight: &[f32],
    epsilon: f32,
    out: &mut [f32],
    first: usize,
    #[comptime] length: usize,
    #[comptime] team: usize,
) {
    let turns = comptime!(length.div_ceil(UNITS));
    let mut weighted = Array::<f32>::new(turns);
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..turns {
        let at = i * UNITS + UNIT_POS as usize;
        let value = x[first + at.min(length - 1)];
        weighted[i] = value * weight[at.min(length - 1)];
        squares += select(at < length, value * value, 0.0);
    }
    let scale =
        (across_cube(squares, UNITS, team, Fold::Sum) / comptime!(length as f32) + epsilon).inverse_sqrt();
    #[unroll]
    for i in 0..turns {
        let at = i * UNITS + UNIT_POS as usize;
        if at < length {
            out[first + at] = weighted[i] * scale;
        }
    }
}

//! Rows put together from the columns of three others.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::target::Target;
use crate::vendor::{await_previous, release_next};

const UNITS: usize = 256;

/// Each source comes with its width. The `count` `columns` are numbered as if the three lay side by side.
pub fn pick_columns(
    gpu: &Gpu,
    sources: [(&Handle, usize); 3],
    rows: usize,
    columns: &Handle,
    count: usize,
) -> Handle {
    let (out, widths) = (gpu.floats(rows * count), sources.map(|source| source.1));
    let [first, second, third] = sources.map(|(values, width)| slice::<f32>(values, rows * width));
    let (columns, picked) = (slice::<u32>(columns, count), slice::<f32>(&out, rows * count));
    let (grid, cube) = (cubes(rows, count.div_ceil(UNITS), 1), units(UNITS));
    // SAFETY: columns are clamped to the last source, and units past the count do nothing.
    unsafe {
        launch!(
            gpu,
            gather_columns,
            grid,
            cube,
            first,
            second,
            third,
            columns,
            picked,
            widths,
            count,
            gpu.target
        )
    };
    out
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn gather_columns(
    first: &[f32],
    second: &[f32],
    third: &[f32],
    columns: &[u32],
    out: &mut [f32],
    #[comptime] widths: [usize; 3],
    #[comptime] count: usize,
    #[comptime] target: Target,
) {
    release_next(target);
    let (row, at) = (CUBE_POS_X as usize, CUBE_POS_Y as usize * UNITS + UNIT_POS as usize);
    let column = columns[at.min(count - 1)] as usize;
    await_previous(target);
    let (a, b, c) = comptime!((widths[0], widths[1], widths[2]));
    if at < count {
        out[row * count + at] = if column < a {
            first[row * a + column]
        } else if column < a + b {
            second[row * b + column - a]
        } else {
            third[row * c + (column - a - b).min(c - 1)]
        };
    }
}

//! What happens to activations on their way into a product: a norm, an activation or a gate.

use cubecl::prelude::*;
use cubecl::server::Handle;
use portfire_core::Activation;

use super::activate::{activate, gated};
use super::output::{Addends, Destination, Output};
use crate::chunk::filled;
use crate::gpu::{Gpu, cubes, launch, slice, units};
use crate::norm::{NormedRun, norm_runs};
use crate::target::Target;
use crate::team::{Fold, across_cube_once};
use crate::vendor::follow_previous;

pub const UNITS: usize = 256;

/// What happens to each row before it is used.
#[derive(Clone, Copy)]
pub enum Transform<'a> {
    None,
    RmsNorm {
        weight: &'a Handle,
        epsilon: f32,
    },
    LayerNorm {
        weight: &'a Handle,
        bias: &'a Handle,
        epsilon: f32,
    },
    Activate(Activation),
    /// The row is `[gate, up]`, and becomes `activation(gate) * up`.
    Gate(Activation),
    /// The row begins with so many other values.
    Skip(usize),
}

/// `tokens` rows of f32, each `width` long after its transform.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a Handle,
    pub tokens: usize,
    pub width: usize,
    pub transform: Transform<'a>,
}

impl Input<'_> {
    /// The transformed rows plus `residual`, as f32.
    pub fn transformed(&self, gpu: &Gpu, residual: Option<&Handle>) -> Handle {
        if let Transform::RmsNorm { weight, epsilon } = self.transform {
            let whole = NormedRun { weight, width: self.width, epsilon };
            return norm_runs(gpu, self.values, [self.tokens, self.width], &[whole], residual);
        }
        let (values, addends) = (gpu.floats(self.tokens * self.width), Addends { bias: None, residual });
        let out = Destination { addends, ..Destination::whole(&values, self.tokens, self.width) }.argument();
        let (vector, source) = self.source();
        let (grid, cube) = (cubes(self.tokens, self.width.div_ceil(8 * UNITS), 1), units(UNITS));
        // SAFETY: reads and writes stop at the end of each row, and the slices hold every row.
        unsafe { launch!(gpu, transform, grid, cube, vector, source, out, gpu.target) };
        values
    }

    pub(super) fn source<N: Size>(&self) -> (usize, SourceLaunch<N>) {
        let (weight, bias, epsilon, activation) = match self.transform {
            Transform::None | Transform::Skip(_) => (None, None, 0.0, None),
            Transform::RmsNorm { weight, epsilon } => (Some(weight), None, epsilon, None),
            Transform::LayerNorm { weight, bias, epsilon } => (Some(weight), Some(bias), epsilon, None),
            Transform::Activate(activation) | Transform::Gate(activation) => {
                (None, None, 0.0, Some(activation))
            }
        };
        let gated = matches!(self.transform, Transform::Gate(_));
        let skip = if let Transform::Skip(count) = self.transform { count } else { 0 };
        let values = slice::<f32>(self.values, self.tokens * (skip + self.width * if gated { 2 } else { 1 }));
        let [weight, bias] = [weight, bias].map(|row| row.map(|row| slice::<f32>(row, self.width)));
        let (weight, bias) = (weight.into(), bias.into());
        let vector = if self.width.is_multiple_of(4) && skip.is_multiple_of(4) { 4 } else { 1 };
        (vector, SourceLaunch::new(values, weight, bias, epsilon, activation, gated, skip, self.width))
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Source<N: Size> {
    values: Box<[Vector<f32, N>]>,
    norm_weight: ComptimeOption<Box<[Vector<f32, N>]>>,
    /// Makes the norm a layer norm.
    norm_bias: ComptimeOption<Box<[Vector<f32, N>]>>,
    epsilon: f32,
    #[cube(comptime)]
    activation: Option<Activation>,
    #[cube(comptime)]
    gated: bool,
    #[cube(comptime)]
    skip: usize,
    #[cube(comptime)]
    pub width: usize,
}

/// What a norm takes off a row, and then multiplies it by.
#[derive(CubeType)]
pub struct Moments {
    pub mean: f32,
    pub scale: f32,
}

/// All of the cube's `units` must make the call.
#[cube]
pub fn moments<N: Size>(
    source: &Source<N>,
    token: usize,
    #[comptime] units: usize,
    #[comptime] team: usize,
) -> Moments {
    let mut mean = 0.0f32;
    let mut scale = 1.0f32;
    if comptime!(source.norm_bias.is_some()) {
        mean = row_mean(source, token, mean, false, units, team);
    }
    if comptime!(source.norm_weight.is_some()) {
        scale = (row_mean(source, token, mean, true, units, team) + source.epsilon).inverse_sqrt();
    }
    Moments { mean, scale }
}

/// An RMSNorm only scales its row. So one who reads the whole row can leave that until after the product.
#[cube]
impl<N: Size> Source<N> {
    pub fn only_scales(&self) -> comptime_type!(bool) {
        comptime!(self.norm_weight.is_some() && self.norm_bias.is_none())
    }

    /// Of a chunk that `load` gave.
    pub fn squares(&self, chunk: usize, loaded: &Sequence<Vector<f32, N>>) -> f32 {
        let vector = N::value().comptime();
        let mut sum = 0.0f32;
        #[unroll]
        for i in 0..comptime!(8 / vector) {
            let x = *loaded.index(comptime!(2 * i));
            sum += select(
                chunk * comptime!(8 / vector) + i < comptime!(self.width / vector),
                (x * x).vector_sum(),
                0.0,
            );
        }
        sum
    }

    pub fn scale(&self, squares: f32) -> f32 {
        (squares * comptime!(1.0 / self.width as f32) + self.epsilon).inverse_sqrt()
    }
}

/// Values `8 * chunk..8 * chunk + 8` of this cube's token, with zeros past the end of the row.
#[cube]
pub fn read<N: Size>(source: &Source<N>, chunk: usize, #[comptime] team: usize) -> Array<f32> {
    // Asked for ahead of a norm's barriers.
    let (token, loaded) = (CUBE_POS_X as usize, load(source, CUBE_POS_X as usize, chunk));
    transformed(source, chunk, &loaded, &moments(source, token, UNITS, team))
}

/// For each vector of a chunk, its input and then its factor.
#[cube]
pub fn load<N: Size>(source: &Source<N>, token: usize, chunk: usize) -> Sequence<Vector<f32, N>> {
    let vector = N::value().comptime();
    let (length, count) = comptime!((source.width / vector, 8 / vector));
    let skip = comptime!(source.skip / vector);
    let row = token * comptime!(skip + if source.gated { 2 * length } else { length }) + skip;
    let mut loaded = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for i in 0..count {
        let at = (chunk * count + i).min(length - 1);
        loaded.push(source.values[row + at]);
        loaded.push(factor(source, row + length, at));
    }
    loaded
}

#[cube]
pub fn transformed<N: Size>(
    source: &Source<N>,
    chunk: usize,
    loaded: &Sequence<Vector<f32, N>>,
    moments: &Moments,
) -> Array<f32> {
    let vector = N::value().comptime();
    let (length, count) = comptime!((source.width / vector, 8 / vector));
    let mut values = filled(8usize, 0.0);
    #[unroll]
    for i in 0..count {
        let at = chunk * count + i;
        let mut x = *loaded.index(comptime!(2 * i)) - Vector::new(moments.mean);
        if comptime!(source.activation.is_some()) {
            x = activate(x, comptime!(source.activation.unwrap()));
        }
        x = x * Vector::new(moments.scale) * *loaded.index(comptime!(2 * i + 1));
        #[comptime]
        if let ComptimeOption::Some(bias) = &source.norm_bias {
            x += bias[at.min(length - 1)];
        }
        #[unroll]
        for e in 0..vector {
            values[i * vector + e] = select(at < length, x.extract(e), 0.0);
        }
    }
    values
}

/// A norm's weight, or a gate's other half, which starts at `ups`.
#[cube]
fn factor<N: Size>(source: &Source<N>, ups: usize, at: usize) -> Vector<f32, N> {
    if comptime!(source.gated) {
        gated(source.values[ups + at], comptime!(source.activation.unwrap()))
    } else {
        #[comptime]
        match &source.norm_weight {
            ComptimeOption::Some(weight) => weight[at],
            ComptimeOption::None => Vector::new(1.0f32),
        }
    }
}

/// The mean of the row's distances from `centre`, or of their squares. Each cube sums the whole row: that
/// is quicker than a kernel of its own would be.
#[cube]
fn row_mean<N: Size>(
    source: &Source<N>,
    token: usize,
    centre: f32,
    #[comptime] squares: bool,
    #[comptime] units: usize,
    #[comptime] team: usize,
) -> f32 {
    let vector = N::value().comptime();
    let length = comptime!(source.width / vector);
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..comptime!(length.div_ceil(units)) {
        let at = i * units + UNIT_POS as usize;
        let x = source.values[token * length + at.min(length - 1)] - Vector::new(centre);
        let x = if squares { x * x } else { x };
        #[unroll]
        for e in 0..vector {
            sum += select(at < length, x.extract(e), 0.0);
        }
    }
    across_cube_once(sum, units, team, Fold::Sum) * comptime!(1.0 / source.width as f32)
}

#[cube]
pub fn own_chunk() -> usize {
    CUBE_POS_Y as usize * UNITS + UNIT_POS as usize
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn transform<N: Size>(source: &Source<N>, out: &mut Output, #[comptime] target: Target) {
    follow_previous(target);
    let (token, first) = (CUBE_POS_X as usize, own_chunk() * 8);
    let mut addends = Array::<f32>::new(8usize);
    #[unroll]
    for i in 0..8usize {
        addends[i] = out.addend(token, (first + i).min(source.width - 1));
    }
    let values = read(source, own_chunk(), comptime!(target.team));
    #[unroll]
    for i in 0..8usize {
        if first + i < source.width {
            out.store(token, first + i, values[i] + addends[i]);
        }
    }
}

//! Where a product's sums go, and what is added to them on the way.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::gpu::{Gpu, cubes, slice, units};

/// `bias` is one row of the result's width; `residual` has the result's shape.
#[derive(Clone, Copy, Default)]
pub struct Addends<'a> {
    pub bias: Option<&'a Handle>,
    pub residual: Option<&'a Handle>,
}

/// Columns `first..` of a result of `tokens` rows of `width`.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub values: &'a Handle,
    pub addends: Addends<'a>,
    /// For each row of the input, what its sums are multiplied by.
    pub factors: Option<&'a Handle>,
    pub tokens: usize,
    pub width: usize,
    pub first: usize,
}

impl<'a> Destination<'a> {
    pub fn whole(values: &'a Handle, tokens: usize, width: usize) -> Self {
        Self { values, addends: Addends::default(), factors: None, tokens, width, first: 0 }
    }

    pub fn argument(&self) -> OutputLaunch {
        let whole = |handle| slice::<f32>(handle, self.tokens * self.width);
        let bias = self.addends.bias.map(|bias| slice::<f32>(bias, self.width));
        let residual = self.addends.residual.map(whole);
        let factors = self.factors.map(|factors| slice::<f32>(factors, factors.size_in_used() as usize / 4));
        let present = [&bias, &residual, &factors].map(Option::is_some);
        OutputLaunch::new(
            whole(self.values),
            bias.into(),
            residual.into(),
            factors.into(),
            self.width as u32,
            self.first as u32,
            present,
        )
    }

    /// Stores the sum of `splits` partial results, each of `rows` values for a token.
    pub fn store_sum(&self, gpu: &Gpu, parts: &Handle, splits: usize, rows: usize) {
        const UNITS: usize = 256;
        assert!(self.first + rows <= self.width);
        let parts = slice::<f32>(parts, splits * self.tokens * rows);
        let (grid, cube) = (cubes(rows.div_ceil(UNITS), self.tokens, 1), units(UNITS));
        // SAFETY: there is a cube row for each token, and units past `rows` do nothing.
        unsafe {
            sum_splits::launch_unchecked(
                &gpu.client,
                grid,
                cube,
                parts,
                self.argument(),
                splits as u32,
                rows as u32,
            )
        };
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Output {
    values: Box<[f32]>,
    bias: ComptimeOption<Box<[f32]>>,
    residual: ComptimeOption<Box<[f32]>>,
    factors: ComptimeOption<Box<[f32]>>,
    width: u32,
    first: u32,
    /// CubeCL's hash of an option leaves out which variant it is. Without this, its disk cache takes the
    /// kernel that adds a bias for the one that adds a residual.
    #[cube(comptime)]
    _present: [bool; 3],
}

#[cube]
impl Output {
    fn at(&self, token: usize, row: usize) -> usize {
        token * self.width as usize + self.first as usize + row
    }

    /// What the sum for a token and a weight row starts from.
    pub fn addend(&self, token: usize, row: usize) -> f32 {
        let mut addend = 0.0f32;
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias {
            addend += bias[self.first as usize + row];
        }
        #[comptime]
        if let ComptimeOption::Some(residual) = &self.residual {
            addend += residual[self.at(token, row)];
        }
        addend
    }

    pub fn factor(&self, token: usize) -> f32 {
        #[comptime]
        match &self.factors {
            ComptimeOption::Some(factors) => factors[token],
            ComptimeOption::None => 1.0f32.runtime(),
        }
    }

    pub fn store(&mut self, token: usize, row: usize, value: f32) {
        let at = self.at(token, row);
        self.values[at] = value;
    }
}

#[cube(launch_unchecked)]
fn sum_splits(parts: &[f32], out: &mut Output, splits: u32, rows: u32) {
    let (token, row) = (CUBE_POS_Y as usize, ABSOLUTE_POS_X as usize);
    if row < rows as usize {
        let (factor, addend) = (out.factor(token), out.addend(token, row));
        let mut sum = 0.0f32;
        for split in 0..splits as usize {
            sum += parts[(split * CUBE_COUNT_Y as usize + token) * rows as usize + row];
        }
        out.store(token, row, sum * factor + addend);
    }
}

//! Vulkan's cooperative matrices. Which lane holds what is the driver's secret, so operands and sums pass through
//! shared memory, as rows of chunks.

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use half::f16;

use crate::chunk::Chunk;

/// A card's square matrices of f16, with sums in f32.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Fragments {
    pub size: usize,
    /// The largest that the driver may choose. If it chooses less, a cube has spare planes, which only copy.
    pub plane: usize,
}

impl Fragments {
    /// `None` outside Vulkan, where CubeCL's matrices need headers that a user may not have.
    pub fn of(client: &Client) -> Option<Self> {
        let (properties, half) = (client.properties(), ElemType::Float(FloatKind::F16));
        let has = |&size: &u32| {
            let wanted = (half, half, ElemType::Float(FloatKind::F32), size, size, size);
            let mut shapes = properties.features.matmul.cmma.iter();
            shapes.any(|it| (it.a_type, it.b_type, it.cd_type, it.m, it.n, it.k) == wanted)
        };
        let (size, plane) =
            ([16, 8].into_iter().find(has)? as usize, properties.hardware.plane_size_max as usize);
        let fits = (size..=4 * size).contains(&plane)
            && 8 * plane <= properties.hardware.max_units_per_cube as usize;
        (client.name().contains("spirv") && fits).then_some(Self { size, plane })
    }

    /// Of one row of an operand.
    pub fn chunks(self) -> usize {
        self.size / 8
    }
}

#[cube]
pub fn own_plane() -> usize {
    PLANE_POS as usize
}

#[cube]
pub fn zeros(#[comptime] count: usize, #[comptime] size: usize) -> Sequence<Matrix<f32>> {
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..count {
        sums.push(Matrix::<f32>::from_value(
            MatrixIdent::Accumulator,
            size,
            size,
            size,
            MatrixLayout::Undefined,
            0.0f32,
        ));
    }
    sums
}

/// The left operand, from rows that lie `stride` chunks apart.
#[cube]
pub fn left(shared: &[Chunk], at: usize, #[comptime] stride: usize, #[comptime] size: usize) -> Matrix<f16> {
    operand(shared, at, stride, size, MatrixIdent::A, MatrixLayout::RowMajor)
}

/// The right operand, from its columns.
#[cube]
pub fn right(shared: &[Chunk], at: usize, #[comptime] stride: usize, #[comptime] size: usize) -> Matrix<f16> {
    operand(shared, at, stride, size, MatrixIdent::B, MatrixLayout::ColMajor)
}

#[cube]
fn operand(
    shared: &[Chunk],
    at: usize,
    #[comptime] stride: usize,
    #[comptime] size: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
) -> Matrix<f16> {
    let mut matrix = Matrix::<f16>::from_value(ident, size, size, size, layout, f16::new(0.0));
    cmma::load(&mut matrix, &shared[at..at + 1], comptime!(words(stride)));
    matrix
}

#[cube]
pub fn add_product(sums: &Matrix<f32>, left: &Matrix<f16>, right: &Matrix<f16>) {
    cmma::execute(left, right, sums, sums);
}

#[cube]
pub fn store_sums(sums: &Matrix<f32>, shared: &mut [Chunk], at: usize, #[comptime] stride: usize) {
    cmma::store(&mut shared[at..at + 1], sums, comptime!(words(stride)), MatrixLayout::RowMajor);
}

#[cube]
pub fn load_sums(sums: &mut Matrix<f32>, shared: &[Chunk], at: usize, #[comptime] stride: usize) {
    cmma::load_with_layout(sums, &shared[at..at + 1], comptime!(words(stride)), MatrixLayout::RowMajor);
}

/// CubeCL counts a stride in the buffer's scalars.
fn words(chunks: usize) -> u32 {
    4 * chunks as u32
}

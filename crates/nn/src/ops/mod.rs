//! The fused operations, as an extension of Burn's backends, and the choice between each and its twin.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod matrix;
mod plain;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::{Int, Tensor};

use crate::Step;
use crate::cache::Layer;
#[cfg(feature = "gpu")]
pub(crate) use gpu::contiguous;
pub use matrix::Matrix;
pub(crate) use plain::PlainCache;

/// What happens to each row before a product reads it.
#[derive(Clone, Copy)]
pub enum Before<'a> {
    Nothing,
    RmsNorm(&'a Tensor<1>, f32),
    /// The row is `[gate, up]`, and becomes `silu(gate) * up`.
    SiluGate,
}

#[derive(ExtensionType)]
pub enum Transform<B: Backend> {
    Nothing,
    RmsNorm { weight: FloatTensor<B>, epsilon: f32 },
    SiluGate,
}

#[derive(ExtensionType)]
pub enum Addend<B: Backend> {
    Absent,
    Present(FloatTensor<B>),
}

/// Burn sends each call to the backend of its tensors' device: one implementation serves every CubeCL
/// device, and one the CPU.
#[backend_extension(Cube: cfg(feature = "gpu"), Flex)]
pub trait Fused: Backend {
    fn transform(x: FloatTensor<Self>, #[extension_type] transform: Transform<Self>) -> FloatTensor<Self>;

    /// `transform(x) × matrixᵀ + bias + residual`.
    fn product(
        x: FloatTensor<Self>,
        #[extension_type] transform: Transform<Self>,
        matrix: &Matrix,
        #[extension_type] bias: Addend<Self>,
        #[extension_type] residual: Addend<Self>,
    ) -> FloatTensor<Self>;

    fn lookup(tokens: IntTensor<Self>, matrix: &Matrix) -> FloatTensor<Self>;

    /// A row of `joined` is a token's queries, keys and values.
    fn attend(joined: FloatTensor<Self>, layer: &Layer, step: &Step) -> FloatTensor<Self>;
}

impl From<Before<'_>> for Transform<Dispatch> {
    fn from(before: Before) -> Self {
        match before {
            Before::Nothing => Self::Nothing,
            Before::RmsNorm(weight, epsilon) => {
                Self::RmsNorm { weight: weight.clone().into_dispatch(), epsilon }
            }
            Before::SiluGate => Self::SiluGate,
        }
    }
}

impl<B: Backend> Addend<B> {
    fn into_option(self) -> Option<FloatTensor<B>> {
        if let Self::Present(tensor) = self { Some(tensor) } else { None }
    }
}

fn addend<const D: usize>(tensor: Option<Tensor<D>>) -> Addend<Dispatch> {
    tensor.map_or(Addend::Absent, |tensor| Addend::Present(tensor.into_dispatch()))
}

pub fn transform(x: Tensor<2>, before: Before, is_plain: bool) -> Tensor<2> {
    if is_plain {
        return plain::transform(x, before);
    }
    Tensor::from_dispatch(Dispatch::transform(x.into_dispatch(), before.into()))
}

pub fn product(
    x: Tensor<2>,
    before: Before,
    matrix: &Matrix,
    bias: Option<Tensor<1>>,
    residual: Option<Tensor<2>>,
) -> Tensor<2> {
    if let Matrix::Plain(weights) = matrix {
        return plain::product(x, before, weights, bias, residual);
    }
    Tensor::from_dispatch(Dispatch::product(
        x.into_dispatch(),
        before.into(),
        matrix,
        addend(bias),
        addend(residual),
    ))
}

pub fn lookup(tokens: Tensor<1, Int>, matrix: &Matrix) -> Tensor<2> {
    if let Matrix::Plain(weights) = matrix {
        return weights.clone().select(0, tokens);
    }
    Tensor::from_dispatch(Dispatch::lookup(tokens.into_dispatch(), matrix))
}

pub fn attend(joined: Tensor<2>, cache_layer: usize, step: &Step) -> Tensor<2> {
    let layer = &step.cache.layers[cache_layer];
    if let crate::cache::Storage::Plain(cache) = &layer.storage {
        return plain::attend(joined, &layer.shape, &mut cache.borrow_mut(), &step.batch);
    }
    Tensor::from_dispatch(Dispatch::attend(joined.into_dispatch(), layer, step))
}

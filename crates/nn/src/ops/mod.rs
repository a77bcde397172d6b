//! The fused operations, as an extension of Burn's backends, and the choice between each and its reference.

mod cpu;
mod cross;
mod delta;
mod experts;
#[cfg(feature = "gpu")]
mod gpu;
mod heads;
mod matrix;
mod plain;
mod plain_attention;
mod slots;
mod sparse;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::activation::sigmoid;
use burn::tensor::{Int, Tensor};
use portfire_sched::Pass;

use crate::cache::{Layer, Storage};
pub use crate::shape::HeadNorms;
use crate::{Activation, Kernels, Step};
pub use cross::remember;
pub use delta::DeltaRule;
pub(crate) use experts::{ExpertBiases, ExpertWeights, Mixture, PerExpert};
#[cfg(feature = "gpu")]
pub(crate) use gpu::tensor_beside;
pub(crate) use heads::HeadMatrices;
pub use matrix::Matrix;
pub(crate) use slots::{convolve, scan};
pub use sparse::{Blocks, Sparse};

/// What happens to each row before a product reads it.
#[derive(Clone, Copy)]
pub enum Before<'a> {
    Nothing,
    RmsNorm(&'a Tensor<1>, f32),
    LayerNorm(&'a Tensor<1>, &'a Tensor<1>, f32),
    Activate(Activation),
    /// The row is `[gate, up]`, and becomes `activation(gate) * up`.
    Gate(Activation),
}

impl Before<'_> {
    pub(crate) fn output_shape(self, [rows, width]: [usize; 2]) -> [usize; 2] {
        [rows, if matches!(self, Self::Gate(_)) { width / 2 } else { width }]
    }
}

#[derive(ExtensionType)]
pub enum Transform<B: Backend> {
    Nothing,
    RmsNorm { weight: FloatTensor<B>, epsilon: f32 },
    LayerNorm { weight: FloatTensor<B>, bias: FloatTensor<B>, epsilon: f32 },
    Activate { activation: Activation },
    Gate { activation: Activation },
}

#[derive(ExtensionType)]
pub enum Norms<B: Backend> {
    Absent,
    Present { query: FloatTensor<B>, key: FloatTensor<B>, epsilon: f32 },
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
    /// `transform(x) + residual`.
    fn transform(
        x: FloatTensor<Self>,
        #[extension_type] transform: Transform<Self>,
        #[extension_type] residual: Addend<Self>,
    ) -> FloatTensor<Self>;

    /// `transform(x) × matrixᵀ + bias + residual`.
    fn matmul(
        x: FloatTensor<Self>,
        #[extension_type] transform: Transform<Self>,
        matrix: &Matrix,
        #[extension_type] bias: Addend<Self>,
        #[extension_type] residual: Addend<Self>,
    ) -> FloatTensor<Self>;

    /// `activation(gate) * up`, where `[gate, up]` is `transform(x) × matrixᵀ`.
    fn gated(
        x: FloatTensor<Self>,
        #[extension_type] transform: Transform<Self>,
        matrix: &Matrix,
        activation: Activation,
    ) -> FloatTensor<Self>;

    /// `residual` plus the outputs for `transform(x)` of the experts with the highest `logits`, weighted.
    fn mix(
        x: FloatTensor<Self>,
        #[extension_type] transform: Transform<Self>,
        logits: FloatTensor<Self>,
        mixture: &Mixture,
        #[extension_type] residual: Addend<Self>,
    ) -> FloatTensor<Self>;

    fn lookup(tokens: IntTensor<Self>, matrix: &Matrix) -> FloatTensor<Self>;

    /// A row of `joined` is a token's queries, keys and values; in cross-attention, only its queries.
    fn attend(
        joined: FloatTensor<Self>,
        #[extension_type] norms: Norms<Self>,
        layer: &Layer,
        step: &Step,
    ) -> FloatTensor<Self>;
}

impl From<Before<'_>> for Transform<Dispatch> {
    fn from(before: Before) -> Self {
        match before {
            Before::Nothing => Self::Nothing,
            Before::RmsNorm(weight, epsilon) => {
                Self::RmsNorm { weight: weight.clone().into_dispatch(), epsilon }
            }
            Before::LayerNorm(weight, bias, epsilon) => Self::LayerNorm {
                weight: weight.clone().into_dispatch(),
                bias: bias.clone().into_dispatch(),
                epsilon,
            },
            Before::Activate(activation) => Self::Activate { activation },
            Before::Gate(activation) => Self::Gate { activation },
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

pub fn transform(x: Tensor<2>, before: Before, residual: Option<Tensor<2>>, kernels: Kernels) -> Tensor<2> {
    if kernels == Kernels::Plain {
        return residual.into_iter().fold(plain::transform(x, before), Tensor::add);
    }
    Tensor::from_dispatch(Dispatch::transform(x.into_dispatch(), before.into(), addend(residual)))
}

pub fn matmul(
    x: Tensor<2>,
    before: Before,
    matrix: &Matrix,
    bias: Option<Tensor<1>>,
    residual: Option<Tensor<2>>,
) -> Tensor<2> {
    match matrix {
        Matrix::Plain(weights) => return plain::matmul(x, before, weights, bias, residual),
        Matrix::Scaled(matrix, factors) => {
            return plain::add(matmul(x, before, matrix, None, None) * factors.clone(), bias, residual);
        }
        _ => {}
    }
    Tensor::from_dispatch(Dispatch::matmul(
        x.into_dispatch(),
        before.into(),
        matrix,
        addend(bias),
        addend(residual),
    ))
}

/// Only for a matrix that [can gate](Matrix::can_gate).
pub fn gated(x: Tensor<2>, before: Before, matrix: &Matrix, activation: Activation) -> Tensor<2> {
    Tensor::from_dispatch(Dispatch::gated(x.into_dispatch(), before.into(), matrix, activation))
}

/// What it gives must go through [`ExpertWeights::collect`].
pub(crate) fn mix(
    x: Tensor<2>,
    before: Before,
    logits: Tensor<2>,
    mixture: &Mixture,
    residual: Option<Tensor<2>>,
) -> Tensor<2> {
    if let ExpertWeights::Plain(experts) = mixture.weights {
        let mixed = plain::mix(plain::transform(x, before), logits, experts, mixture);
        return residual.into_iter().fold(mixed, Tensor::add);
    }
    Tensor::from_dispatch(Dispatch::mix(
        x.into_dispatch(),
        before.into(),
        logits.into_dispatch(),
        mixture,
        addend(residual),
    ))
}

pub fn lookup(tokens: Tensor<1, Int>, matrix: &Matrix) -> Tensor<2> {
    match matrix {
        Matrix::Plain(weights) => weights.clone().select(0, tokens),
        // A table is one tensor, and so has one factor.
        Matrix::Scaled(matrix, factors) => lookup(tokens, matrix) * factors.clone().narrow(1, 0, 1),
        _ => Tensor::from_dispatch(Dispatch::lookup(tokens.into_dispatch(), matrix)),
    }
}

/// RMSNorm of each row's first columns, by one weight and its epsilon after another. The rest stay as they are.
pub fn norm_runs(x: Tensor<2>, runs: &[(&Tensor<1>, f32)], kernels: Kernels) -> Tensor<2> {
    #[cfg(feature = "gpu")]
    if kernels == Kernels::Fused
        && let Some(normed) = gpu::norm_runs(&x, runs)
    {
        return normed;
    }
    let (mut parts, mut first, width) = (Vec::new(), 0, x.dims()[1]);
    for &(weight, epsilon) in runs {
        let [length] = weight.dims();
        parts.push(transform(
            x.clone().narrow(1, first, length),
            Before::RmsNorm(weight, epsilon),
            None,
            kernels,
        ));
        first += length;
    }
    parts.extend((first < width).then(|| x.narrow(1, first, width - first)));
    Tensor::cat(parts, 1)
}

/// Those of a lone row on a card stay where they are. Burn would copy them, unless they end at an aligned address.
pub fn first_columns(x: Tensor<2>, count: usize) -> Tensor<2> {
    #[cfg(feature = "gpu")]
    if x.dims()[0] == 1
        && let Some(buffer) = crate::Buffer::of(&x)
    {
        let after = buffer.handle().size_in_used() - (count * size_of::<f32>()) as u64;
        return tensor_beside(&x, [1, count], buffer.handle().clone().offset_end(after));
    }
    x.narrow(1, 0, count)
}

/// These 32-bit `columns` of the three, side by side.
pub fn pick_columns(sources: [Tensor<2>; 3], columns: &Tensor<1, Int>, kernels: Kernels) -> Tensor<2> {
    #[cfg(feature = "gpu")]
    if kernels == Kernels::Fused
        && let Some(picked) = gpu::pick_columns(&sources, columns)
    {
        return picked;
    }
    #[cfg(not(feature = "gpu"))]
    let _ = kernels;
    Tensor::cat(sources.into(), 1).select(1, columns.clone())
}

/// `x * sigmoid(logits) + residual`, where each logit is for an equal run of its row's columns.
pub fn sigmoid_gate(
    x: Tensor<2>,
    logits: Tensor<2>,
    residual: Option<Tensor<2>>,
    kernels: Kernels,
) -> Tensor<2> {
    let ([rows, width], [_, gates]) = (x.dims(), logits.dims());
    assert!(
        logits.dims()[0] == rows && width.is_multiple_of(gates),
        "{gates} gates do not fit rows of {width}"
    );
    assert!(residual.iter().all(|residual| residual.dims() == x.dims()), "the residual has another shape");
    #[cfg(feature = "gpu")]
    if kernels == Kernels::Fused
        && let Some(gated) = gpu::sigmoid_gate(&x, &logits, residual.as_ref())
    {
        return gated;
    }
    #[cfg(not(feature = "gpu"))]
    let _ = kernels;
    let gated = x.reshape([rows, gates, width / gates]) * sigmoid(logits).unsqueeze_dim(2);
    residual.into_iter().fold(gated.reshape([rows, width]), Tensor::add)
}

pub fn attend(joined: Tensor<2>, norms: Option<&HeadNorms>, cache_layer: usize, step: &Step) -> Tensor<2> {
    attend_as(joined, norms, cache_layer, None, step)
}

pub fn attend_as(
    joined: Tensor<2>,
    norms: Option<&HeadNorms>,
    cache_layer: usize,
    sparse: Option<Sparse>,
    step: &Step,
) -> Tensor<2> {
    let (cache, layer) = (&step.cache, &step.cache.layers[cache_layer]);
    // The two number their pages apart.
    let is_encoding = step.batch.spans.iter().any(|span| matches!(span.pass, Pass::Encoder));
    assert!(
        cache.capacity.source_pages == 0 || is_encoding == layer.shape.is_encoders(),
        "an encoder's attention must not be causal, and a decoder's must be"
    );
    assert!(
        sparse.is_none() || layer.shape.can_be_sparse(),
        "sparse attention is causal, with no window, cap, sinks or bias"
    );
    if cache.capacity.forks && layer.shape.is_causal {
        cross::fork(layer, step);
    }
    if let Storage::Plain(pages) = &mut *layer.storage.borrow_mut() {
        return plain_attention::attend(joined, norms, layer, pages, sparse, &step.batch);
    }
    cache.measure_range(layer, &joined, 0, norms);
    let range = layer.range.borrow();
    let fused = |joined, norms: Option<&HeadNorms>| match sparse {
        Some(sparse) => sparse.fused(joined, norms, layer, step),
        None => attend_fused(joined, norms, layer, step),
    };
    let Some(scales) = &range.scales else { return fused(joined, norms) };
    let (joined, norms) = scales.apply(joined, 0, norms);
    let out = fused(joined, norms.as_ref());
    if matches!(sparse, Some(Sparse::Choose { .. })) { out } else { out * scales.values }
}

fn attend_fused(joined: Tensor<2>, norms: Option<&HeadNorms>, layer: &Layer, step: &Step) -> Tensor<2> {
    let norms = norms.map_or(Norms::Absent, |HeadNorms { query, key, epsilon }| Norms::Present {
        query: query.clone().into_dispatch(),
        key: key.clone().into_dispatch(),
        epsilon: *epsilon,
    });
    Tensor::from_dispatch(Dispatch::attend(joined.into_dispatch(), norms, layer, step))
}

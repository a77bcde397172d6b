//! The fused operations on every CubeCL device: `portfire-kernels`.

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;
use portfire_kernels::{self as kernels, Addends, Gpu, HeadNorms, Input, NormedRun, Routes};

use super::{Addend, ExpertWeights, Fused, Matrix, Mixture, Norms, Transform};
use crate::buffer::{contiguous, primitive};
use crate::cache::{Layer, Storage};
use crate::{Activation, Step};

impl Fused for CubeBackend {
    fn transform(x: CubeTensor, transform: Transform<Self>, residual: Addend<Self>) -> CubeTensor {
        let residual = residual.into_option().map(|tensor| floats(&tensor));
        with_input(&x, transform, |input| {
            rows_beside(&x, input.width, input.transformed(&Gpu::new(x.client.clone()), residual.as_ref()))
        })
    }

    fn matmul(
        x: CubeTensor,
        transform: Transform<Self>,
        matrix: &Matrix,
        bias: Addend<Self>,
        residual: Addend<Self>,
    ) -> CubeTensor {
        let matrix = on_card(matrix);
        let [bias, residual] =
            [bias, residual].map(|addend| addend.into_option().map(|tensor| floats(&tensor)));
        let addends = Addends { bias: bias.as_ref(), residual: residual.as_ref() };
        with_input(&x, transform, |input| rows_beside(&x, matrix.rows(), matrix.matmul(input, addends)))
    }

    fn gated(
        x: CubeTensor,
        transform: Transform<Self>,
        matrix: &Matrix,
        activation: Activation,
    ) -> CubeTensor {
        let matrix = on_card(matrix);
        with_input(&x, transform, |input| rows_beside(&x, matrix.rows() / 2, matrix.gated(input, activation)))
    }

    fn mix(
        x: CubeTensor,
        transform: Transform<Self>,
        logits: CubeTensor,
        mixture: &Mixture,
        residual: Addend<Self>,
    ) -> CubeTensor {
        let Mixture { shape, each, .. } = mixture;
        let own =
            [&each.factors, &each.preferences].map(|own| own.clone().map(|own| floats(&primitive(own))));
        let own = own.each_ref().map(Option::as_ref);
        let route =
            |gpu| Routes::choose(gpu, &floats(&logits), x.shape()[0], shape.routing(), shape.scale, own);
        let residual = residual.into_option().map(|tensor| floats(&tensor));
        let mixed = with_input(&x, transform, |input| match mixture.weights {
            ExpertWeights::Resident(gpu, pool, placed) => pool.mix(
                input,
                &route(gpu),
                placed,
                shape.activation,
                mixture.card_biases().as_ref(),
                residual.as_ref(),
            ),
            ExpertWeights::Offloaded(store, layer) => {
                store.mix(*layer, input, &route(&store.gpu), mixture, residual)
            }
            _ => panic!("the experts are on another device than their input"),
        });
        rows_beside(&x, x.shape()[1], mixed)
    }

    fn lookup(tokens: CubeTensor, matrix: &Matrix) -> CubeTensor {
        let matrix = on_card(matrix);
        let ids = contiguous(&burn_cubecl::kernel::cast(tokens.clone(), DType::I32));
        rows_beside(&tokens, matrix.columns(), matrix.lookup(&ids, tokens.shape()[0]))
    }

    fn attend(joined: CubeTensor, norms: Norms<Self>, layer: &Layer, step: &Step) -> CubeTensor {
        let Storage::Gpu(cache) = &*layer.storage.borrow() else {
            panic!("the cache is on another device than its input")
        };
        let weights = match norms {
            Norms::Present { query, key, epsilon } => Some((floats(&query), floats(&key), epsilon)),
            Norms::Absent => None,
        };
        let norms = weights.as_ref().map(|(query, key, epsilon)| HeadNorms { query, key, epsilon: *epsilon });
        rows_beside(
            &joined,
            layer.shape.widths().0,
            cache.attend(&floats(&joined), norms, step.table(layer.stage)),
        )
    }
}

/// `None` on the CPU.
pub fn norm_runs(x: &Tensor<2>, runs: &[(&Tensor<1>, f32)]) -> Option<Tensor<2>> {
    let on_card = x.clone().try_into_primitive::<CubeBackend>().ok()?;
    let weights: Vec<_> = runs.iter().map(|run| floats(&primitive(run.0.clone()))).collect();
    let run = |(weight, &(own, epsilon)): (_, &(&Tensor<1>, f32))| NormedRun {
        weight,
        width: own.dims()[0],
        epsilon,
    };
    let runs: Vec<_> = weights.iter().zip(runs).map(run).collect();
    let values =
        kernels::norm_runs(&Gpu::new(on_card.client.clone()), &floats(&on_card), x.dims(), &runs, None);
    Some(tensor_beside(x, x.dims(), values))
}

/// `None` on the CPU.
pub fn sigmoid_gate(x: &Tensor<2>, logits: &Tensor<2>, residual: Option<&Tensor<2>>) -> Option<Tensor<2>> {
    let gpu = Gpu::new(x.clone().try_into_primitive::<CubeBackend>().ok()?.client);
    let ([rows, width], buffer) = (x.dims(), |tensor: &Tensor<2>| floats(&primitive(tensor.clone())));
    let (shape, residual) = ([rows, width, logits.dims()[1]], residual.map(buffer));
    let values = kernels::sigmoid_gate(&gpu, [&buffer(x), &buffer(logits)], shape, residual.as_ref());
    Some(tensor_beside(x, x.dims(), values))
}

/// `None` on the CPU.
pub fn pick_columns(sources: &[Tensor<2>; 3], columns: &Tensor<1, Int>) -> Option<Tensor<2>> {
    let gpu = Gpu::new(sources[0].clone().try_into_primitive::<CubeBackend>().ok()?.client);
    let list = columns.clone().try_into_primitive::<CubeBackend>().ok()?;
    let buffers = sources.each_ref().map(|source| floats(&primitive(source.clone())));
    let (parts, [rows, _], [count]) =
        ([0, 1, 2].map(|at| (&buffers[at], sources[at].dims()[1])), sources[0].dims(), columns.dims());
    let values = kernels::pick_columns(&gpu, parts, rows, &contiguous(&list), count);
    Some(tensor_beside(&sources[0], [rows, count], values))
}

/// `values` as a tensor on the card of `like`.
pub fn tensor_beside(like: &Tensor<2>, shape: [usize; 2], values: Handle) -> Tensor<2> {
    let like = primitive(like.clone());
    let (client, device) = (like.client.clone(), like.device.clone());
    Tensor::from_primitive::<CubeBackend>(CubeTensor::new_contiguous(
        client,
        device,
        shape.into(),
        values,
        DType::F32,
    ))
}

fn on_card(matrix: &Matrix) -> &kernels::Matrix {
    let Matrix::Gpu(matrix) = matrix else { panic!("the weights are on another device than their input") };
    matrix
}

fn with_input<T>(x: &CubeTensor, transform: Transform<CubeBackend>, run: impl FnOnce(Input) -> T) -> T {
    let [tokens, width] = x.shape().dims();
    let (values, norm_weight, norm_bias);
    let (width, transform) = match transform {
        Transform::Nothing => (width, kernels::Transform::None),
        Transform::RmsNorm { weight, epsilon } => {
            norm_weight = floats(&weight);
            (width, kernels::Transform::RmsNorm { weight: &norm_weight, epsilon })
        }
        Transform::LayerNorm { weight, bias, epsilon } => {
            (norm_weight, norm_bias) = (floats(&weight), floats(&bias));
            (width, kernels::Transform::LayerNorm { weight: &norm_weight, bias: &norm_bias, epsilon })
        }
        Transform::Activate { activation } => (width, kernels::Transform::Activate(activation)),
        Transform::Gate { activation } => (width / 2, kernels::Transform::Gate(activation)),
    };
    values = floats(x);
    run(Input { values: &values, tokens, width, transform })
}

fn floats(tensor: &CubeTensor) -> Handle {
    assert_eq!(tensor.dtype, DType::F32, "layers take f32 activations");
    contiguous(tensor)
}

/// `values` as a tensor with as many rows as `like`, on its device.
fn rows_beside(like: &CubeTensor, width: usize, values: Handle) -> CubeTensor {
    let shape = [like.shape()[0], width].into();
    CubeTensor::new_contiguous(like.client.clone(), like.device.clone(), shape, values, DType::F32)
}

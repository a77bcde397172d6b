//! The fused operations on Burn's CPU backend: `portfire-cpu`'s SIMD kernels.

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Int, Tensor, TensorData};
use portfire_cpu::Sequence;

use super::{Addend, Fused, Matrix, Transform};
use crate::Step;
use crate::cache::{Layer, Storage};

type Floats = FloatTensor<Flex>;

impl Fused for Flex {
    fn transform(x: Floats, transform: Transform<Self>) -> Floats {
        let [rows, width] = x.shape().dims();
        match transform {
            Transform::Nothing => x,
            Transform::RmsNorm { weight, epsilon } => filled([rows, width], |out| {
                portfire_cpu::rms_norm(values(&contiguous(x)), values(&contiguous(weight)), epsilon, out);
            }),
            Transform::SiluGate => filled([rows, width / 2], |out| {
                portfire_cpu::silu_gate(values(&contiguous(x)), width / 2, out)
            }),
        }
    }

    fn product(
        x: Floats,
        transform: Transform<Self>,
        matrix: &Matrix,
        bias: Addend<Self>,
        residual: Addend<Self>,
    ) -> Floats {
        let (matrix, x) = (on_cpu(matrix), contiguous(Self::transform(x, transform)));
        filled([x.shape()[0], matrix.rows()], |out| {
            if let Some(residual) = residual.into_option() {
                out.copy_from_slice(values(&contiguous(residual)));
            }
            if let Some(bias) = bias.into_option().map(contiguous) {
                out.iter_mut().zip(values(&bias).iter().cycle()).for_each(|(sum, bias)| *sum += bias);
            }
            matrix.add_product(values(&x), out);
        })
    }

    fn lookup(tokens: IntTensor<Self>, matrix: &Matrix) -> Floats {
        let (matrix, tokens) = (on_cpu(matrix), Tensor::<1, Int>::from_primitive::<Flex>(tokens).into_data());
        filled([tokens.num_elements(), matrix.columns()], |out| {
            for (token, row) in tokens.iter::<i64>().zip(out.chunks_exact_mut(matrix.columns())) {
                matrix.row(token as usize, row);
            }
        })
    }

    fn attend(joined: Floats, layer: &Layer, step: &Step) -> Floats {
        let Storage::Cpu(cache) = &layer.storage else {
            panic!("the cache is on another device than its input")
        };
        let (shape, spans) = (&layer.shape, step.batch.spans.iter());
        let sequences: Vec<_> = spans
            .map(|span| Sequence { start: span.start, tokens: span.tokens.len(), pages: &span.pages })
            .collect();
        filled([joined.shape()[0], shape.query_heads * shape.head_dim], |out| {
            let joined = contiguous(joined);
            cache.borrow_mut().attend(
                values(&joined),
                &sequences,
                &shape.frequencies,
                shape.scale,
                shape.window,
                out,
            );
        })
    }
}

fn on_cpu(matrix: &Matrix) -> &portfire_cpu::Matrix {
    let Matrix::Cpu(matrix) = matrix else { panic!("the weights are on another device than their input") };
    matrix
}

fn contiguous(tensor: Floats) -> Floats {
    assert_eq!(tensor.dtype(), DType::F32, "layers take f32 activations");
    if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }
}

fn values(tensor: &Floats) -> &[f32] {
    tensor.as_slice().expect("the tensor was made contiguous")
}

/// A tensor of zeros, once `fill` has had its way with them.
fn filled(shape: [usize; 2], fill: impl FnOnce(&mut [f32])) -> Floats {
    let mut values = vec![0.0; shape[0] * shape[1]];
    fill(&mut values);
    Floats::from_data(TensorData::new(values, shape))
}

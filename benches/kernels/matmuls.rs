//! The products of a 7B Llama's layer, each with the kernel that encodes its activations.

use burn::tensor::{self, Device};
use portfire_formats::{DType, RawTensor};
use portfire_nn::ops::{self, Before, Matrix};
use portfire_nn::{HotKernel, Placement};

use crate::{Calls, Workload, noise};

struct Matmul {
    dtype: DType,
    rows: usize,
    columns: usize,
    tokens: usize,
}

/// Short rows, and then few.
const GEMMA_MLP: [(DType, (usize, usize)); 2] = [(DType::Q4K, (20_480, 2560)), (DType::Q4K, (2560, 10_240))];

pub fn all() -> Vec<Box<dyn Workload>> {
    let layer = [(12_288, 4096), (4096, 4096), (22_016, 4096), (4096, 11_008)];
    let others = [DType::Q4K, DType::Q6K, DType::Q8_0, DType::F16].map(|dtype| (dtype, (4096, 11_008)));
    let matrices: Vec<_> =
        layer.map(|shape| (DType::Q4_0, shape)).into_iter().chain(others).chain(GEMMA_MLP).collect();
    let at = |tokens| {
        matrices
            .iter()
            .map(move |&(dtype, (rows, columns))| Box::new(Matmul { dtype, rows, columns, tokens }) as _)
    };
    [1, 8, 32, 512].into_iter().flat_map(at).collect()
}

impl Workload for Matmul {
    fn name(&self) -> String {
        format!("{} {}×{}, batch {}", self.dtype, self.rows, self.columns, self.tokens)
    }

    fn bytes_and_operations(&self) -> (f64, f64) {
        (
            (self.rows * self.dtype.row_bytes(self.columns)) as f64,
            (2 * self.tokens * self.rows * self.columns) as f64,
        )
    }

    fn prepare(&self, placement: &Placement, copies: usize) -> Calls {
        let weights = [RawTensor::random(self.dtype, self.rows, self.columns, 2)];
        let matrices: Vec<Matrix> = (0..copies).map(|_| Matrix::new(placement, &weights)).collect();
        let x = noise(self.tokens, self.columns, &placement.device);
        Box::new(move || {
            let matmuls =
                matrices.iter().map(|matrix| ops::matmul(x.clone(), Before::Nothing, matrix, None, None));
            matmuls.reduce(|first, _| first).expect("there is a copy")
        })
    }

    fn built_in(&self, device: &Device) -> Calls {
        let [x, weights] =
            [self.tokens, self.rows].map(|rows| noise(rows, self.columns, device).cast(tensor::DType::F16));
        Box::new(move || x.clone().matmul(weights.clone().transpose()))
    }

    fn kernel(&self) -> HotKernel {
        match self.tokens {
            1 => HotKernel::Decode,
            2..=16 => HotKernel::SmallBatch,
            _ => HotKernel::Prefill,
        }
    }
}

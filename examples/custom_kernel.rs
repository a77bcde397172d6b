//! A kernel of your own, in a layer, checked against its plain reference on any device:
//!
//! `cargo run --release --example custom_kernel -- vulkan`

use portfire::Kernels;
use portfire::burn::tensor::Distribution;
use portfire::kernel::{Buffer, cubecl};
use portfire::nn::Tensor;

mod kernel {
    use super::cubecl;
    use cubecl::prelude::*;

    /// One thread for each value.
    #[cube(launch)]
    pub fn snake(x: &[f32], alpha: &[f32], out: &mut [f32], #[comptime] width: usize) {
        let index = ABSOLUTE_POS;
        if index < out.len() {
            let alpha = alpha[index % width];
            let wave = (alpha * x[index]).sin();
            out[index] = x[index] + wave * wave / alpha;
        }
    }
}

/// The Snake activation, `x + sin²(αx) / α`, with an `α` for each column. A model would take `alpha` from
/// `weights.tensor(..)` and `kernels` from `weights.kernels()`.
struct Snake {
    alpha: Tensor<1>,
    kernels: Kernels,
}

impl Snake {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.fused(&x).unwrap_or_else(|| self.plain(x))
    }

    /// The specification, and what runs on the CPU and under `--kernels plain`.
    fn plain(&self, x: Tensor<2>) -> Tensor<2> {
        let alpha = self.alpha.clone().unsqueeze::<2>();
        let wave = (x.clone() * alpha.clone()).sin();
        x + wave.clone() * wave / alpha
    }

    fn fused(&self, x: &Tensor<2>) -> Option<Tensor<2>> {
        let [rows, width] = x.dims();
        let (x, alpha) =
            Buffer::of(x).zip(Buffer::of(&self.alpha)).filter(|_| self.kernels == Kernels::Fused)?;
        let (out, threads) = (x.empty([rows, width]), cubecl::CubeDim::new_1d(256));
        let cubes = cubecl::calculate_cube_count_elemwise(x.client(), rows * width, threads);
        kernel::snake::launch(
            x.client(),
            cubes,
            threads,
            x.argument(),
            alpha.argument(),
            out.argument(),
            width,
        );
        Some(out.into_tensor())
    }
}

fn main() -> anyhow::Result<()> {
    let device = portfire::open_device(&std::env::args().nth(1).unwrap_or("auto".into()).parse()?)?;
    // Odd sizes, since a kernel's faults are mostly at its edges.
    let alpha = Tensor::random([301], Distribution::Uniform(0.5, 2.0), &device);
    let x = Tensor::random([7, 301], Distribution::Uniform(-1.5, 1.5), &device);
    let layer = Snake { alpha, kernels: Kernels::Fused };
    if layer.fused(&x).is_none() {
        println!("this device runs the plain reference, so there is no kernel to check");
        return Ok(());
    }

    let difference = (layer.forward(x.clone()) - layer.plain(x)).abs().into_data();
    anyhow::ensure!(
        difference.iter::<f32>().all(|error| error < 1e-3),
        "the kernel and its reference differ"
    );
    println!("the kernel agrees with its plain reference");
    Ok(())
}

//! A tensor as a user's own kernel takes it.

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::{BufferArg, Client};

/// A tensor on a GPU, as f32 values that lie end to end.
pub struct Buffer(CubeTensor);

impl Buffer {
    /// `None` on the CPU, where a layer runs its plain twin. The values are shared: do not write to them.
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let tensor = tensor.clone().cast(DType::F32).try_into_primitive::<CubeBackend>().ok()?;
        Some(Self(burn_cubecl::kernel::into_contiguous(tensor)))
    }

    /// Room for a kernel's output, on the same device.
    pub fn empty<const D: usize>(&self, shape: [usize; D]) -> Self {
        let (client, device) = (self.0.client.clone(), self.0.device.clone());
        let values = client.empty(shape.iter().product::<usize>() * size_of::<f32>());
        Self(CubeTensor::new_contiguous(client, device, shape.into(), values, DType::F32))
    }

    /// What launches kernels on its device.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// For a kernel's `&[f32]` or `&mut [f32]`.
    pub fn argument(&self) -> BufferArg {
        // SAFETY: a contiguous tensor's buffer holds all of its values.
        unsafe { BufferArg::from_raw_parts(self.0.handle.clone(), self.0.shape().num_elements()) }
    }

    /// `D` must be its number of dimensions.
    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_primitive::<CubeBackend>(self.0)
    }
}

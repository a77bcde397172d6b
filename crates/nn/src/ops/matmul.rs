//! A matrix product that is f32 on every device.

use burn::tensor::{DType, Tensor};

/// `left.matmul(right)`, which on NVIDIA cards would round both factors to TF32.
pub fn matmul_f32<const D: usize>(left: Tensor<D>, right: Tensor<D>) -> Tensor<D> {
    assert_eq!([left.dtype(), right.dtype()], [DType::F32; 2], "layers take f32 activations");
    #[cfg(feature = "gpu")]
    if let Some(product) = without_matrix_cores(&left, &right) {
        return product;
    }
    left.matmul(right)
}

/// Runs the kernel that Burn itself takes where a card has no TF32. `None` on the CPU.
#[cfg(feature = "gpu")]
fn without_matrix_cores<const D: usize>(left: &Tensor<D>, right: &Tensor<D>) -> Option<Tensor<D>> {
    use burn_cubecl::CubeBackend;
    use burn_cubecl::kernel::matmul::init_matmul_output;
    use cubecl::prelude::Scalar;
    use cubek::matmul::definition::MatmulElems;
    use cubek::matmul::launch::launch_ref;
    use cubek::matmul::multi_level::Strategy;
    use cubek::std::InputBinding;

    let on_card = |factor: &Tensor<D>| factor.clone().try_into_primitive::<CubeBackend>().ok();
    let (left, right) = (on_card(left)?, on_card(right)?);
    let product = init_matmul_output(&left, &right, DType::F32);
    let single = f32::elem_type_native();
    let [left, right] = [left, right].map(|factor| InputBinding::new(factor.binding(), single));
    let strategy = Strategy::SimpleUnit(Default::default()).into();
    let mut types = MatmulElems::from_single_dtype(single);
    launch_ref(&strategy, &product.client, left, right, product.clone().binding(), &mut types)
        .expect("this kernel needs no feature of the card");
    Some(Tensor::from_primitive::<CubeBackend>(product))
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    #[test]
    #[should_panic(expected = "layers take f32 activations")]
    fn another_type_is_refused_and_not_read_as_f32() {
        let ones = Tensor::<2>::ones([2, 2], &Device::flex());
        matmul_f32(ones.clone().cast(DType::F16), ones);
    }
}

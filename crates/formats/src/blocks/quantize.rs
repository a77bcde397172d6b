//! f32 to stored weights, rounding as llama.cpp's reference quantisers do.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;

/// The types that [`quantize`] can write.
pub const QUANTIZE_TARGETS: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0];

/// Packs `values` into `out`, which needs no alignment. `dtype` is one of [`QUANTIZE_TARGETS`].
pub fn quantize(dtype: DType, values: &[f32], out: &mut [u8]) {
    assert!(values.len().is_multiple_of(dtype.block_len()), "the values end inside a block");
    assert_eq!(out.len(), dtype.row_bytes(values.len()), "the values and the output differ in length");
    match dtype {
        DType::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        DType::F16 => halves(values, out),
        DType::BF16 => each_block(values, out, |&[value]| bf16::from_f32(value).to_le_bytes()),
        DType::Q8_0 => each_block(values, out, q8_0),
        DType::Q4_0 => each_block(values, out, q4_0),
        _ => panic!("there is no quantiser for {dtype}"),
    }
}

fn each_block<const LEN: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    pack: impl Fn(&[f32; LEN]) -> [u8; BYTES],
) {
    for (values, block) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *block = pack(values);
    }
}

/// Goes through an aligned buffer, since only the slice conversion uses vector instructions.
fn halves(values: &[f32], out: &mut [u8]) {
    const CHUNK: usize = 256;
    let mut buffer = [f16::ZERO; CHUNK];
    for (values, out) in values.chunks(CHUNK).zip(out.chunks_mut(2 * CHUNK)) {
        let buffer = &mut buffer[..values.len()];
        buffer.convert_from_f32_slice(values);
        out.copy_from_slice(bytemuck::cast_slice(buffer));
    }
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = extreme(values).abs() / 127.0;
    let inverse = inverse(scale);
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        // This is `round`, which on baseline x86-64 would be a library call for each weight.
        *code = (value * inverse + 0.5f32.next_down().copysign(*value)) as i8 as u8;
    }
    block
}

/// The extreme value gets code 0, which stands for -8, so the scale has the opposite sign.
fn q4_0(values: &[f32; 32]) -> [u8; 18] {
    let scale = extreme(values) / -8.0;
    let inverse = inverse(scale);
    let codes = values.map(|value| ((value * inverse + 8.5) as u8).min(15));
    let mut block = [0; 18];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = codes[i] | (codes[i + 16] << 4);
    }
    block
}

/// The first value of the greatest magnitude.
fn extreme(values: &[f32; 32]) -> f32 {
    values.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

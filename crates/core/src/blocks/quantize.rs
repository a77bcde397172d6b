//! f32 to stored weights. Types with one scale to a block round as llama.cpp's reference quantisers do.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::fit::fit;
use super::{Group, pack};
use crate::DType::{self, BF16, F16, F32, Q4_0, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};

/// The types that [`quantize`] can write.
pub const QUANTIZE_TARGETS: [DType; 10] = [F32, F16, BF16, Q8_0, Q6K, Q5K, Q5_1, Q5_0, Q4K, Q4_0];

/// Packs `values` into `out`, which needs no alignment. `dtype` is one of [`QUANTIZE_TARGETS`].
pub fn quantize(dtype: DType, values: &[f32], out: &mut [u8]) {
    assert!(values.len().is_multiple_of(dtype.block_len()), "the values end inside a block");
    assert_eq!(out.len(), dtype.row_bytes(values.len()), "the values and the output differ in length");
    let scheme = || dtype.scheme().expect("a block type has a scheme");
    match dtype {
        F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        F16 => halves(values, out),
        BF16 => each_block(values, out, |&[value]| bf16::from_f32(value).to_le_bytes()),
        Q8_0 => each_block(values, out, q8_0),
        Q4_0 => each_block(values, out, |values| pack::q4_0(&centred(values, 8))),
        Q5_0 => each_block(values, out, |values| pack::q5_0(&centred(values, 16))),
        Q5_1 => each_block(values, out, |values| pack::q5_1(&from_minimum(values, 31))),
        Q4K => each_block(values, out, |values| pack::q4_k(&fit::<32>(scheme(), values))),
        Q5K => each_block(values, out, |values| pack::q5_k(&fit::<32>(scheme(), values))),
        Q6K => each_block(values, out, |values| pack::q6_k(&fit::<16>(scheme(), values))),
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

/// The extreme value gets code 0, which stands for `-zero`, so the scale has the opposite sign.
#[inline(always)]
fn centred(values: &[f32; 32], zero: u8) -> Group {
    let scale = extreme(values) / -f32::from(zero);
    let (inverse, shift) = (inverse(scale), f32::from(zero) + 0.5);
    let codes = values.map(|value| ((value * inverse + shift) as u8).min(2 * zero - 1));
    Group { codes, scale: f16::from_f32(scale), ..Group::default() }
}

fn from_minimum(values: &[f32; 32], top: u8) -> Group {
    let (min, max) =
        values.iter().fold((f32::MAX, f32::MIN), |(min, max), &value| (min.min(value), max.max(value)));
    let scale = (max - min) / f32::from(top);
    let inverse = inverse(scale);
    let codes = values.map(|value| (((value - min) * inverse + 0.5) as u8).min(top));
    Group { codes, scale: f16::from_f32(scale), min: f16::from_f32(min), ..Group::default() }
}

/// The first value of the greatest magnitude.
pub(super) fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

pub(super) fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

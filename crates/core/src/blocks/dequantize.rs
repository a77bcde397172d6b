//! Stored weights to f32.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Group, unpack};
use crate::DType;

/// Weights expanded at a time: a whole number of blocks of every type, small enough for the stack.
const CHUNK: usize = 256;

/// Expands `bytes`, which need no alignment, into `out`.
pub fn dequantize(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(dtype.block_len()), "the output ends inside a block");
    assert_eq!(bytes.len(), dtype.row_bytes(out.len()), "the bytes and the output differ in length");
    let mut halves = [f16::ZERO; CHUNK];
    let mut groups = [Group::default(); CHUNK / Group::LEN];
    for (bytes, out) in bytes.chunks(dtype.row_bytes(CHUNK)).zip(out.chunks_mut(CHUNK)) {
        match dtype.scheme() {
            None if dtype == DType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            None if dtype == DType::F16 => {
                let halves = &mut halves[..out.len()];
                bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
                halves.convert_to_f32_slice(out);
            }
            None => {
                for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = bf16::from_le_bytes(bytes).to_f32();
                }
            }
            Some(scheme) => {
                let groups = &mut groups[..out.len() / Group::LEN];
                unpack(dtype, bytes, groups);
                for (group, out) in groups.iter().zip(out.as_chunks_mut().0) {
                    *out = scheme.weights(group);
                }
            }
        }
    }
}

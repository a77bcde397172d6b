//! The cache as kernels read and write it.
//!
//! Quantised, a chunk's eight values are bytes, raised by 128 and in the order of quads. Each 32 values of a key
//! or of a value share an f16 scale, as in Q8_0. A head's scales in a page lie as `[dim / 32][slot]` for keys, and
//! as `[slot / 8][dim / 32][8]` for values.

use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use super::{Heads, PAGE};
use crate::Entries;
use crate::chunk::{Chunk, Halves, narrow};
use crate::gpu::{Gpu, cubes, slice, units};
use crate::stage::Stage;
use crate::target::Isa;
use crate::target::Target;
use crate::vendor::{mask_and_set, prefetch};

/// Values that share a scale. Their pairs lie with half as many neighbouring units.
const GROUP: usize = 32;
/// The most units in a cube that stores.
const UNITS: usize = 128;

/// A layer's keys, or its values.
pub struct Store {
    values: Handle,
    scales: Option<Handle>,
    chunks: usize,
}

impl Store {
    pub fn new(gpu: &Gpu, chunks: usize, is_quantized: bool) -> Self {
        let (values, scales) =
            if is_quantized { (8 * chunks, Some(chunks / 2)) } else { (16 * chunks, None) };
        Self { values: gpu.client.empty(values), scales: scales.map(|bytes| gpu.client.empty(bytes)), chunks }
    }

    pub fn bytes(chunks: usize, is_quantized: bool) -> usize {
        if is_quantized { 8 * chunks + chunks / 2 } else { 16 * chunks }
    }

    pub fn clear(&self, gpu: &Gpu) {
        for buffer in self.scales.iter().chain([&self.values]) {
            let chunks = buffer.size_in_used() as usize / 16;
            let (grid, out) =
                (cubes(chunks.div_ceil(UNITS).min(8192), 1, 1), slice::<u32>(buffer, 4 * chunks));
            // SAFETY: writes stop at `chunks`.
            unsafe { zero::launch_unchecked(&gpu.client, grid, units(UNITS), out, chunks as u32) };
        }
    }

    /// Its buffers, by pages of so many chunks.
    pub fn entries(&self, gpu: &Gpu, chunks: usize) -> Vec<Entries> {
        let entries = |buffer, bytes| Entries::new(gpu, buffer, self.chunks / chunks, bytes);
        match &self.scales {
            Some(scales) => vec![entries(&self.values, 8 * chunks), entries(scales, chunks / 2)],
            None => vec![entries(&self.values, 16 * chunks)],
        }
    }

    /// Only for f16.
    pub fn as_chunks(&self) -> BufferArg {
        slice::<u32>(&self.values, 4 * self.chunks)
    }

    pub fn reader(&self) -> ReaderLaunch {
        let Some(scales) = &self.scales else {
            return ReaderLaunch::new(Some(self.as_chunks()).into(), None.into());
        };
        let codes = slice::<u32>(&self.values, 2 * self.chunks);
        let bytes = QuantizedLaunch::new(
            codes,
            slice::<f16>(scales, self.chunks / 4),
            slice::<u32>(scales, self.chunks / 8),
        );
        ReaderLaunch::new(None.into(), Some(bytes).into())
    }

    pub fn writer(&self) -> WriterLaunch {
        match &self.scales {
            Some(scales) => WriterLaunch::new(
                slice::<f16>(scales, self.chunks / 4),
                Some(slice::<u8>(&self.values, 8 * self.chunks)).into(),
                None.into(),
            ),
            None => {
                let [halves, pairs] = [(); 2].map(|()| slice::<f16>(&self.values, 8 * self.chunks));
                WriterLaunch::new(halves, None.into(), Some(pairs).into())
            }
        }
    }
}

#[cube(launch_unchecked)]
fn zero(chunks: &mut [Chunk], count: u32) {
    for at in range_stepped(ABSOLUTE_POS_X, count, CUBE_COUNT_X * CUBE_DIM_X) {
        chunks[at as usize] = Chunk::new(0u32);
    }
}

/// Has one of the two.
#[derive(CubeLaunch, CubeType)]
pub struct Reader {
    halves: ComptimeOption<Box<[Chunk]>>,
    quantized: ComptimeOption<Quantized>,
}

#[derive(CubeLaunch, CubeType)]
pub struct Quantized {
    codes: Box<[Vector<u32, Const<2>>]>,
    scales: Box<[f16]>,
    scale_chunks: Box<[Chunk]>,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Side {
    Keys,
    Values,
}

#[cube]
impl Reader {
    /// Chunk number `at`, as f16.
    pub fn chunk(&self, at: usize, #[comptime] side: Side, #[comptime] isa: Isa) -> Chunk {
        let mut chunk = Chunk::new(0u32);
        #[comptime]
        if let ComptimeOption::Some(halves) = &self.halves {
            chunk = halves[at];
        }
        #[comptime]
        if let ComptimeOption::Some(quantized) = &self.quantized {
            let scales = match side {
                Side::Keys => {
                    let scale = quantized.scales[at / comptime!(GROUP / 8 * PAGE) * PAGE + at % PAGE];
                    Chunk::new(u32::reinterpret(Halves::new(scale)))
                }
                Side::Values => quantized.scale_chunks[at / GROUP],
            };
            let codes = quantized.codes[at];
            #[unroll]
            for pair in 0..4usize {
                // As in `dequantize`, for weights: a byte in the low bits of 1024 needs no conversion.
                let bytes = codes.extract(comptime!(pair / 2)) >> comptime!(pair as u32 % 2 * 8);
                let raised = Halves::reinterpret(mask_and_set(bytes, 0x00ff_00ffu32, 0x6400_6400u32, isa));
                let values =
                    (raised - Halves::new(f16::new(1152.0))) * Halves::reinterpret(scales.extract(pair));
                chunk.insert(pair, u32::reinterpret(values));
            }
        }
        chunk
    }

    /// Does nothing to quantised pages.
    pub fn prefetch(&self, at: usize, #[comptime] target: Target) {
        #[comptime]
        if let ComptimeOption::Some(halves) = &self.halves {
            prefetch(halves, at, target);
        }
    }

    /// Makes chunk number `from` copy number `index` of `stage`. Only for f16.
    pub fn stage(
        &self,
        stage: &mut Stage,
        #[comptime] index: usize,
        from: usize,
        shared: &mut [Chunk],
        to: usize,
    ) {
        #[comptime]
        if let ComptimeOption::Some(halves) = &self.halves {
            stage.start(index, halves, from, shared, to);
        }
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Writer {
    /// The values; or where there are codes, their scales.
    halves: Box<[f16]>,
    codes: ComptimeOption<Box<[u8]>>,
    /// Or else the values again, two at a time.
    pairs: ComptimeOption<Box<[Halves]>>,
}

/// Two neighbouring values of a head, as the cache will hold them: each is its code times the scale.
#[derive(CubeType)]
pub struct Rounded {
    pub first: f32,
    pub second: f32,
    scale: f32,
}

#[cube]
impl Rounded {
    pub fn values(&self) -> (f32, f32) {
        (as_half(self.first * self.scale), as_half(self.second * self.scale))
    }
}

#[cube]
fn as_half(value: f32) -> f32 {
    f32::cast_from(f16::cast_from(value))
}

#[cube]
impl Writer {
    /// The whole cube, of so many `units`, must make the call.
    pub fn round(&self, first: f32, second: f32, #[comptime] units: usize) -> Rounded {
        if comptime!(self.codes.is_some()) {
            // Through shared memory, as a plane may be shorter than a group; as bits, so that a NaN is the largest.
            let mut sizes = Shared::<[u32]>::new_slice(units);
            let unit = UNIT_POS as usize;
            sizes[unit] = u32::reinterpret(first.abs()).max(u32::reinterpret(second.abs()));
            sync_cube();
            let mut largest = 0u32;
            #[unroll]
            for i in 0..comptime!(GROUP / 2) {
                largest = largest.max(sizes[unit - unit % comptime!(GROUP / 2) + i]);
            }
            sync_cube();
            let largest = f32::reinterpret(largest);
            let inverse = 127.0 / largest.max(1e-30);
            Rounded {
                first: (first * inverse).round(),
                second: (second * inverse).round(),
                scale: as_half(largest / 127.0),
            }
        } else {
            Rounded { first, second, scale: 1.0f32.runtime() }
        }
    }

    /// Stores one of a token's values as f16.
    pub fn store_value(
        &mut self,
        page: usize,
        slot: usize,
        dim: usize,
        value: f32,
        #[comptime] heads: Heads,
    ) {
        self.halves[8 * (page + slot / 8 * comptime!(heads.padded_dim()) + dim) + slot % 8] =
            f16::cast_from(value);
    }

    /// Stores values `dim` and `dim + 1` of a token, in the page that starts at chunk `page`.
    pub fn store(
        &mut self,
        page: usize,
        slot: usize,
        dim: usize,
        rounded: &Rounded,
        #[comptime] side: Side,
        #[comptime] heads: Heads,
    ) {
        let is_pair = comptime!(side == Side::Keys && self.pairs.is_some());
        #[comptime]
        if let ComptimeOption::Some(pairs) = &mut self.pairs {
            if is_pair {
                pairs[4 * (page + dim / 8 * PAGE + slot) + dim % 8 / 2] =
                    narrow(rounded.first, rounded.second);
            }
        }
        #[unroll]
        for i in 0..comptime!(if is_pair { 0usize } else { 2 }) {
            let value = if comptime!(i == 0) { rounded.first } else { rounded.second };
            let (chunk, place, scale) = match side {
                Side::Keys => {
                    (page + dim / 8 * PAGE + slot, dim % 8 + i, page / 4 + dim / GROUP * PAGE + slot)
                }
                Side::Values => {
                    let chunk = page + slot / 8 * comptime!(heads.padded_dim()) + dim + i;
                    (chunk, slot % 8, chunk / GROUP * 8 + slot % 8)
                }
            };
            #[comptime]
            match &mut self.codes {
                ComptimeOption::Some(codes) => {
                    codes[8 * chunk + place / 4 * 4 + place % 2 * 2 + place / 2 % 2] =
                        u8::cast_from(u32::cast_from(value + 128.0));
                    if (dim + i) % GROUP == 0 {
                        self.halves[scale] = f16::cast_from(rounded.scale);
                    }
                }
                ComptimeOption::None => self.halves[8 * chunk + place] = f16::cast_from(value),
            }
        }
    }
}

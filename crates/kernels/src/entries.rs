//! Copying some of a buffer's pages or slots to the host, and back.

use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use rayon::prelude::*;

use crate::gpu::{Gpu, cubes, slice, units};

const UNITS: usize = 256;
/// Of the card's memory for one copy, unless one entry is larger.
const STAGED_BYTES: usize = 16 << 20;
/// In one copy, since Vulkan's grids may be only 65,535 long.
const MOST_ENTRIES: usize = 4096;

/// A buffer of numbered entries, each of whole words.
pub struct Entries {
    gpu: Gpu,
    buffer: Handle,
    count: usize,
    bytes: usize,
}

impl Entries {
    pub(crate) fn new(gpu: &Gpu, buffer: &Handle, count: usize, bytes: usize) -> Self {
        assert!(bytes.is_multiple_of(size_of::<u32>()));
        Self { gpu: gpu.clone(), buffer: buffer.clone(), count, bytes }
    }

    pub fn read(&self, numbers: &[u32]) -> Result<Vec<Vec<u8>>, String> {
        let mut entries = Vec::new();
        for numbers in numbers.chunks(self.at_once()) {
            let packed = self.gpu.client.empty(numbers.len() * self.bytes);
            self.copy(numbers, &packed, true);
            let bytes = self.gpu.client.read_one(packed).map_err(|error| error.to_string())?;
            entries.par_extend(bytes.par_chunks_exact(self.bytes).take(numbers.len()).map(<[u8]>::to_vec));
        }
        Ok(entries)
    }

    /// No number may come twice.
    pub fn write(&self, numbers: &[u32], entries: &[&[u8]]) -> Result<(), String> {
        for (numbers, entries) in numbers.chunks(self.at_once()).zip(entries.chunks(self.at_once())) {
            let (client, length) = (&self.gpu.client, numbers.len() * self.bytes);
            let packed = client.empty(length);
            // Either way this waits, or the copies in the queue could take as much memory as the cache.
            let mut staged = if self.gpu.reads_host_memory() {
                // A read is the one way to get CubeCL's pinned memory, which a write need not copy again.
                client.read_one(packed.clone())
            } else {
                cubecl::future::block_on(client.sync()).map(|()| Bytes::from_bytes_vec(vec![0; length]))
            }
            .map_err(|error| error.to_string())?;
            staged
                .par_chunks_exact_mut(self.bytes)
                .zip(entries)
                .for_each(|(room, entry)| room.copy_from_slice(entry));
            client.write(&packed, staged);
            self.copy(numbers, &packed, false);
        }
        Ok(())
    }

    fn at_once(&self) -> usize {
        (STAGED_BYTES / self.bytes).clamp(1, MOST_ENTRIES)
    }

    fn copy(&self, numbers: &[u32], packed: &Handle, packs: bool) {
        assert!(numbers.iter().all(|&number| (number as usize) < self.count));
        let (client, words) = (&self.gpu.client, self.bytes / size_of::<u32>());
        let (all, some) =
            (slice::<u32>(&self.buffer, self.count * words), slice::<u32>(packed, numbers.len() * words));
        let (from, to) = if packs { (all, some) } else { (some, all) };
        let list = slice::<u32>(&client.create_from_slice(bytemuck::cast_slice(numbers)), numbers.len());
        let grid = cubes(words.div_ceil(8 * UNITS).min(1024), numbers.len(), 1);
        // SAFETY: each number was seen to be an entry's, and copying stops at `words`.
        unsafe {
            copy_entries::launch_unchecked(client, grid, units(UNITS), from, to, list, words as u32, packs)
        };
    }
}

#[cube(launch_unchecked)]
fn copy_entries(from: &[u32], to: &mut [u32], numbers: &[u32], words: u32, #[comptime] packs: bool) {
    let (spread, packed) = (numbers[CUBE_POS_Y as usize] * words, CUBE_POS_Y * words);
    for at in range_stepped(ABSOLUTE_POS_X, words, CUBE_COUNT_X * CUBE_DIM_X) {
        if comptime!(packs) {
            to[(packed + at) as usize] = from[(spread + at) as usize];
        } else {
            to[(spread + at) as usize] = from[(packed + at) as usize];
        }
    }
}

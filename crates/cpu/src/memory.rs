//! Large buffers, and an output that threads share.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{MmapMut, MmapRaw};

use crate::simd::CACHE_LINE;

/// Aligned zeros, which take no memory until they are written.
pub fn zeroed(bytes: usize) -> MmapMut {
    MmapMut::map_anon(bytes).unwrap_or_else(|error| panic!("cannot allocate {bytes} bytes: {error}"))
}

/// One mapping for several matrices, so that small ones too lie in huge pages. A product crosses a small page every
/// 4 KiB of each of its streams, and looking that up stalls it.
pub struct Arena {
    mapping: Arc<MmapRaw>,
    used: AtomicUsize,
}

/// A part of an arena, which no other overlaps.
pub struct Plot {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    /// For plots of these sizes.
    pub fn new(sizes: impl Iterator<Item = usize>) -> Self {
        let mapping = zeroed(sizes.map(|bytes| bytes.next_multiple_of(CACHE_LINE)).sum());
        // Where the system refuses, small pages are only slower.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Self { mapping: Arc::new(mapping.into()), used: 0.into() }
    }

    pub fn take(&self, bytes: usize) -> Plot {
        let start = self.used.fetch_add(bytes.next_multiple_of(CACHE_LINE), Ordering::Relaxed);
        assert!(start + bytes <= self.mapping.len(), "the arena is full");
        Plot { mapping: self.mapping.clone(), range: start..start + bytes }
    }
}

impl Deref for Plot {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping, and only this plot reaches it.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Plot {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe {
            std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.range.start), self.range.len())
        }
    }
}

/// Left to itself, glibc hands each layer's activations back to the system, and the next layer faults them in again.
pub fn keep_freed_activations() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the calls take only numbers, and any thread may make them. The first limit is the highest allowed.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 20);
    }
}

/// A slice that tasks write at once, in places too interleaved for `split_at_mut`.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `slice`, whose callers give each element to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Only to prefetch.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    /// # Safety
    /// No other slice that overlaps `range` may be in use while this one is.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

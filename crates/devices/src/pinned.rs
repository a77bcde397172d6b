//! Host memory that a card's kernels can read.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use crate::{Backend, Card, amd, nvidia};

/// Locked in place, and at the same address for the host and the card. The card must have finished reading
/// it before it is dropped.
pub struct Pinned {
    start: NonNull<c_void>,
    len: usize,
    backend: Backend,
    index: usize,
}

impl Card {
    /// `None` if the driver refuses, or is Vulkan, for which CubeCL offers no such memory.
    pub fn pin(&self, len: usize) -> Option<Pinned> {
        self.pin_as(len, false)
    }

    /// The same, for all cards of this backend, each of which sees what another writes while it runs.
    pub fn pin_for_all(&self, len: usize) -> Option<Pinned> {
        self.pin_as(len, true)
    }

    fn pin_as(&self, len: usize, is_shared: bool) -> Option<Pinned> {
        let start = NonNull::new(match self.backend {
            Backend::Cuda => nvidia::pin(self.index, len, is_shared)?,
            Backend::Hip => amd::pin(self.index, len, is_shared)?,
            Backend::Cpu | Backend::Vulkan => return None,
        })?;
        Some(Pinned { start, len, backend: self.backend, index: self.index })
    }
}

// SAFETY: the memory belongs to no thread, and a shared reference reaches it only through atomics, or unsafely.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// One that cards may be reading or writing.
    #[inline]
    pub fn word(&self, byte: usize) -> &AtomicU32 {
        assert!(byte.is_multiple_of(4) && byte + 4 <= self.len);
        // SAFETY: it lies within the memory, which drivers align to far more.
        unsafe { AtomicU32::from_ptr(self.start.as_ptr().byte_add(byte).cast()) }
    }

    /// # Safety
    /// Nothing may write these bytes meanwhile.
    pub unsafe fn read(&self, byte: usize, out: &mut [u8]) {
        assert!(byte + out.len() <= self.len);
        // SAFETY: they lie within the memory, and the caller vouches for the rest.
        unsafe {
            self.start.cast::<u8>().add(byte).as_ptr().copy_to_nonoverlapping(out.as_mut_ptr(), out.len())
        };
    }

    /// # Safety
    /// Nothing may read or write these bytes meanwhile.
    pub unsafe fn write(&self, byte: usize, bytes: &[u8]) {
        assert!(byte + bytes.len() <= self.len);
        // SAFETY: as in `read`.
        unsafe {
            self.start.cast::<u8>().add(byte).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }

    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the driver has mapped `len` bytes, for this value alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().cast(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: each driver gets back its own allocation, once.
        unsafe {
            match self.backend {
                Backend::Cuda => nvidia::unpin(self.index, self.start.as_ptr()),
                _ => _ = cubecl_hip_sys::hipFreeHost(self.start.as_ptr()),
            }
        }
    }
}

//! Host memory that stands for a card's: full of NaN at first, and fenced by addresses that fault.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::sync::OnceLock;

use libc::{
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::card::ALIGNMENT;

/// Repeated, this byte is a NaN in every floating-point type, and -1 as an index.
pub const POISON: u8 = 0xff;
pub const PAGE: usize = 4096;
const GUARD: usize = 1 << 30;
const POISON_FILE_SIZE: usize = 8 << 20;

/// A range of addresses, all of which fault until they are opened.
pub struct Reservation {
    start: usize,
    size: usize,
}

impl Reservation {
    pub fn new(size: usize) -> io::Result<Self> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: a new mapping, at an address of the system's choice.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, PROT_NONE, flags, -1, 0) };
        if start == MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self { start: start as usize, size })
        }
    }

    /// Makes whole pages usable, and gives their address. They are private views of one poisoned file,
    /// so that a large allocation costs neither time nor memory until it is written.
    pub fn open(&self, offset: usize, size: usize) -> io::Result<usize> {
        assert!(offset + size <= self.size);
        let (start, file) = (self.start + offset, poison_file()?.as_raw_fd());
        let flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
        for done in (0..size).step_by(POISON_FILE_SIZE) {
            let length = POISON_FILE_SIZE.min(size - done);
            // SAFETY: the range lies within this reservation.
            if unsafe { libc::mmap((start + done) as _, length, PROT_READ | PROT_WRITE, flags, file, 0) }
                == MAP_FAILED
            {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(start)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is this reservation's own.
        unsafe { libc::munmap(self.start as _, self.size) };
    }
}

fn poison_file() -> io::Result<&'static File> {
    static FILE: OnceLock<File> = OnceLock::new();
    if let Some(file) = FILE.get() {
        return Ok(file);
    }
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"hip-double".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&vec![POISON; POISON_FILE_SIZE])?;
    Ok(FILE.get_or_init(|| file))
}

/// A buffer that ends, as nearly as its alignment allows, where a guard begins.
pub struct Buffer {
    pub start: usize,
    pub size: usize,
    reservation: Reservation,
}

impl Buffer {
    pub fn new(size: usize) -> io::Result<Self> {
        let pages = size.checked_next_multiple_of(PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let reservation = Reservation::new(pages.saturating_add(2 * GUARD))?;
        let start = reservation.open(GUARD, pages)? + pages - size.next_multiple_of(ALIGNMENT);
        Ok(Self { start, size, reservation })
    }

    pub fn holds(&self, address: usize, size: usize) -> bool {
        address.checked_sub(self.start).is_some_and(|offset| offset.saturating_add(size) <= self.size)
    }

    /// Whether the address is in the buffer or in one of its guards.
    pub fn is_near(&self, address: usize) -> bool {
        address.wrapping_sub(self.reservation.start) < self.reservation.size
    }

    pub fn offset_of(&self, address: usize) -> isize {
        address.wrapping_sub(self.start) as isize
    }
}

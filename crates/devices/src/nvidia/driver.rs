//! The few calls of CUDA's driver API that describe a card, or pin memory for it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::Library;

use crate::probe::text;

/// A `CUresult` other than success.
pub type Failure = c_uint;

pub const OUT_OF_MEMORY: Failure = 2;
pub const STUB_LIBRARY: Failure = 34;
pub const NO_DEVICE: Failure = 100;
pub const NOT_FOUND: Failure = 500;
pub const DRIVER_MISMATCH: Failure = 803;

// Values of `CUdevice_attribute`.
const INTEGRATED: c_uint = 18;
const CAPABILITY_MAJOR: c_uint = 75;
const CAPABILITY_MINOR: c_uint = 76;

/// Calls a function of a library that returns zero for success.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        match $library.get::<unsafe extern "C" fn($($type),*) -> Failure>(stringify!($name).as_bytes()) {
            Ok(function) => match function($($argument),*) {
                0 => Ok(()),
                failure => Err(failure),
            },
            Err(_) => Err($crate::nvidia::driver::NOT_FOUND),
        }
    };
}
pub(super) use call;

pub struct Driver(Library);

pub struct Properties {
    pub name: String,
    /// 90 for `sm_90`.
    pub capability: c_int,
    pub integrated: bool,
    pub memory: u64,
}

impl Driver {
    /// The library that cudarc will get, since these are its names in its order.
    pub fn get() -> Option<&'static Self> {
        const NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
        static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
            // SAFETY: these are the names of NVIDIA's driver library.
            NAMES.iter().find_map(|name| unsafe { Library::new(name) }.ok()).map(Driver)
        });
        DRIVER.as_ref()
    }

    /// The newest CUDA release that the driver supports.
    pub fn version(&self) -> Result<[u32; 2], Failure> {
        let mut version = 0;
        // SAFETY: the signature is that of cuda.h, and the pointer is to a live integer.
        unsafe { call!(self.0, cuDriverGetVersion(&mut version => *mut c_int)) }?;
        Ok([version / 1000, version % 1000 / 10].map(c_int::unsigned_abs))
    }

    /// Starts the driver, but makes no context, and so takes none of a card's memory.
    pub fn cards(&self) -> Result<Vec<Properties>, Failure> {
        let mut count = 0;
        // SAFETY: the signatures are those of cuda.h, and the pointer is to a live integer.
        unsafe {
            call!(self.0, cuInit(0 => c_uint))?;
            call!(self.0, cuDeviceGetCount(&mut count => *mut c_int))?;
        }
        (0..count).map(|index| self.properties(self.device(index)?)).collect()
    }

    fn device(&self, index: c_int) -> Result<c_int, Failure> {
        let mut device = 0;
        // SAFETY: the signature is that of cuda.h, and the pointer is to a live integer.
        unsafe { call!(self.0, cuDeviceGet(&mut device => *mut c_int, index => c_int)) }?;
        Ok(device)
    }

    fn attribute(&self, device: c_int, which: c_uint) -> Result<c_int, Failure> {
        let mut value = 0;
        // SAFETY: the signature is that of cuda.h, and the pointer is to a live integer.
        unsafe {
            call!(self.0, cuDeviceGetAttribute(&mut value => *mut c_int, which => c_uint, device => c_int))
        }?;
        Ok(value)
    }

    fn properties(&self, device: c_int) -> Result<Properties, Failure> {
        let (mut name, mut memory) = ([0; 256], 0);
        // SAFETY: the signatures are those of cuda.h, and the buffer has the length given.
        unsafe {
            call!(self.0, cuDeviceGetName(name.as_mut_ptr() => *mut c_char, 256 => c_int, device => c_int))?;
            call!(self.0, cuDeviceTotalMem_v2(&mut memory => *mut usize, device => c_int))?;
        }
        Ok(Properties {
            name: text(&name),
            capability: self.attribute(device, CAPABILITY_MAJOR)? * 10
                + self.attribute(device, CAPABILITY_MINOR)?,
            integrated: self.attribute(device, INTEGRATED)? != 0,
            memory: memory as u64,
        })
    }

    /// Runs `work` in the card's primary context. That is slow to make, so it is kept for CubeCL.
    fn in_context(&self, index: usize, work: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        let (device, mut context) = (self.device(index as c_int)?, ptr::null_mut());
        // SAFETY: the signatures are those of cuda.h, and the pointer is to a live value. The thread gets
        // back the context that it had.
        unsafe {
            call!(self.0, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device => c_int))?;
            call!(self.0, cuCtxPushCurrent_v2(context => *mut c_void))?;
            let outcome = work();
            call!(self.0, cuCtxPopCurrent_v2(&mut context => *mut *mut c_void))?;
            outcome
        }
    }

    pub fn free_memory(&self, index: usize) -> Result<u64, Failure> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the signature is that of cuda.h, and the pointers are to live integers.
        self.in_context(index, || unsafe {
            call!(self.0, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize))
        })?;
        Ok(free as u64)
    }

    /// Under unified addressing, which every 64-bit system has, kernels use the host's own pointer.
    pub fn pin(&self, index: usize, len: usize) -> Result<*mut c_void, Failure> {
        let mut start = ptr::null_mut();
        // SAFETY: the signature is that of cuda.h, and the pointer is to a live value.
        self.in_context(index, || unsafe {
            call!(self.0, cuMemAllocHost_v2(&mut start => *mut *mut c_void, len => usize))
        })?;
        Ok(start)
    }

    /// # Safety
    /// `start` must come from [`pin`](Self::pin), and be in use no more.
    pub unsafe fn unpin(&self, index: usize, start: *mut c_void) -> Result<(), Failure> {
        // SAFETY: the signature is that of cuda.h, and the caller vouches for the pointer.
        self.in_context(index, || unsafe { call!(self.0, cuMemFreeHost(start => *mut c_void)) })
    }
}

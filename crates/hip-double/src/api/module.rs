//! Loading and launching kernels.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::{Out, answer, status};
use crate::card::Card;
use crate::error::Code;
use crate::execute::{Kernel, Launch};
use crate::record::record;
use crate::runtime::{CURRENT_CARD, StreamId, Work, runtime};

const IMAGE_MARK: &str = "hip-double ";

/// What the double's hiprtc gives as code: a line with the target, the source, a NUL, and AMD's code object.
pub fn image(target: &str, source: &CStr, code_object: &[u8]) -> Vec<u8> {
    [IMAGE_MARK.as_bytes(), target.as_bytes(), b"\n", source.to_bytes_with_nul(), code_object].concat()
}

struct Module {
    source: String,
    card: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLoadData(module: Out<Box<Module>>, image: *const c_char) -> c_int {
    answer(module, || {
        // SAFETY: an image of ours has a NUL after its source, and an ELF file has one in its header.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let (target, source) =
            text.strip_prefix(IMAGE_MARK).and_then(|text| text.split_once('\n')).ok_or_else(|| {
                Code::InvalidImage.because("only code from the double's own hiprtc can be loaded")
            })?;
        let card = CURRENT_CARD.get();
        let wanted = &Card::get(card)?.target;
        if target != wanted {
            return Err(Code::NoBinaryForGpu.because(format!("code for {target} is loaded on a {wanted}")));
        }
        Ok(Box::new(Module { source: source.into(), card }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleGetFunction(
    kernel: Out<&'static Kernel>,
    module: Option<&Module>,
    name: *const c_char,
) -> c_int {
    answer(kernel, || {
        let module = module.ok_or(Code::InvalidHandle)?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        Ok(Box::leak(Box::new(Kernel::load(&module.source, &name, module.card)?)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLaunchKernel(
    kernel: Option<&'static Kernel>,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: StreamId,
    arguments: *const *const u8,
    _extra: *const *const c_void,
) -> c_int {
    status(|| {
        let kernel = kernel.ok_or(Code::InvalidHandle)?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller gives an argument for each parameter, as HIP requires.
        let launch = unsafe { Launch::new(kernel, grid, block, shared_bytes as usize, arguments) }?;
        record(&launch)?;
        // SAFETY: a launch is no copy, so there is nothing to promise.
        unsafe { runtime().submit(stream, &Work::Launch(launch)) }
    })
}

//! hiprtc: passes a source to the real one, for the current card unless the options name a target.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use super::Out;
use super::module::image;
use crate::card::Card;
use crate::compile::amd;
use crate::error::{Code, Result};
use crate::runtime::CURRENT_CARD;
use crate::settings::settings;

// The values of `hiprtcResult`.
const SUCCESS: c_int = 0;
const INVALID_INPUT: c_int = 3;
const INVALID_PROGRAM: c_int = 4;
const COMPILATION_FAILED: c_int = 6;
const INTERNAL_ERROR: c_int = 11;

const TARGET_OPTION: &str = "--offload-arch=";

struct Program {
    source: CString,
    image: Vec<u8>,
    log: Vec<u8>,
}

fn compile(source: &CStr, mut options: Vec<CString>) -> Result<Vec<u8>> {
    let named = options.iter().find_map(|option| option.to_str().ok()?.strip_prefix(TARGET_OPTION));
    let target = match named {
        Some(target) => target.to_string(),
        None => Card::get(CURRENT_CARD.get())?.target.clone(),
    };
    options.retain(|option| !option.to_bytes().starts_with(TARGET_OPTION.as_bytes()));
    options.push(CString::new(format!("{TARGET_OPTION}{target}")).map_err(|_| Code::InvalidValue)?);
    Ok(image(&target, source, &amd::compile(source, &options)?))
}

fn size_of_output(output: Option<&Vec<u8>>, size: Out<usize>) -> c_int {
    let Some((output, size)) = output.zip(size) else { return INVALID_INPUT };
    size.write(output.len());
    SUCCESS
}

unsafe fn copy_output(output: Option<&Vec<u8>>, buffer: *mut u8) -> c_int {
    let Some(output) = output.filter(|_| !buffer.is_null()) else { return INVALID_INPUT };
    // SAFETY: the caller has asked for the size, and made room.
    unsafe { ptr::copy_nonoverlapping(output.as_ptr(), buffer, output.len()) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcVersion(major: Out<c_int>, minor: Out<c_int>) -> c_int {
    let Some((major, minor)) = major.zip(minor) else { return INVALID_INPUT };
    let Ok(settings) = settings() else { return INTERNAL_ERROR };
    major.write(settings.version / 10_000_000);
    minor.write(settings.version / 100_000 % 100);
    SUCCESS
}

/// Headers given by value are refused, since the host's compilation would not see them.
#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcCreateProgram(
    program: Out<Box<Program>>,
    source: *const c_char,
    _name: *const c_char,
    header_count: c_int,
    _headers: *const *const c_char,
    _header_names: *const *const c_char,
) -> c_int {
    let Some(program) = program.filter(|_| !source.is_null() && header_count == 0) else {
        return INVALID_INPUT;
    };
    // SAFETY: the caller gives a C string.
    let source = unsafe { CStr::from_ptr(source) }.into();
    program.write(Box::new(Program { source, image: Vec::new(), log: Vec::new() }));
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcCompileProgram(
    program: Option<&mut Program>,
    option_count: c_int,
    options: *const *const c_char,
) -> c_int {
    let Some(program) = program else { return INVALID_PROGRAM };
    // SAFETY: the caller gives that many C strings.
    let option = |index| unsafe { CStr::from_ptr(*options.offset(index as isize)) }.into();
    match compile(&program.source, (0..option_count).map(option).collect()) {
        Ok(image) => {
            program.image = image;
            SUCCESS
        }
        Err(error) => {
            program.log = format!("{}\0", error.cause.unwrap_or_else(|| format!("{:?}", error.code))).into();
            COMPILATION_FAILED
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcGetCodeSize(program: Option<&Program>, size: Out<usize>) -> c_int {
    size_of_output(program.map(|program| &program.image), size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcGetCode(program: Option<&Program>, buffer: *mut u8) -> c_int {
    // SAFETY: the caller gives a buffer of the code's size.
    unsafe { copy_output(program.map(|program| &program.image), buffer) }
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcGetProgramLogSize(program: Option<&Program>, size: Out<usize>) -> c_int {
    size_of_output(program.map(|program| &program.log), size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcGetProgramLog(program: Option<&Program>, buffer: *mut u8) -> c_int {
    // SAFETY: the caller gives a buffer of the log's size.
    unsafe { copy_output(program.map(|program| &program.log), buffer) }
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcDestroyProgram(program: Option<&mut Option<Box<Program>>>) -> c_int {
    program.and_then(Option::take).map_or(INVALID_PROGRAM, |_| SUCCESS)
}

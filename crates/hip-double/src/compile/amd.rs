//! Compilation by AMD's real hiprtc, which decides whether a kernel is valid for its target.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex};
use std::{fs, ptr};

use libloading::os::unix::{Library, RTLD_NOW, Symbol};

use super::{digest, once};
use crate::error::{Code, Result};
use crate::settings::settings;

type Program = *mut c_void;
type Strings = *const *const c_char;

/// Gives the code object. The cause of an error is the compiler's log.
pub fn compile(source: &CStr, options: &[CString]) -> Result<Vec<u8>> {
    let settings = settings()?;
    // The include path leads into one build of the double, and holds no headers.
    let significant: Vec<_> = options.iter().filter(|option| !option.to_bytes().starts_with(b"-I")).collect();
    let path = settings.cache.join(format!("{}.hsaco", digest((&settings.hiprtc, source, significant))));
    once(&path, |draft| Ok(fs::write(draft, run_hiprtc(source, options)?)?))?;
    Ok(fs::read(path)?)
}

fn run_hiprtc(source: &CStr, options: &[CString]) -> Result<Vec<u8>> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = ptr::null_mut();
    // SAFETY: the signatures are those of hiprtc.h, and every pointer outlives the program.
    unsafe {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        let create = function::<Create>("hiprtcCreateProgram")?;
        let compile =
            function::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>("hiprtcCompileProgram")?;
        let destroy = function::<unsafe extern "C" fn(*mut Program) -> c_int>("hiprtcDestroyProgram")?;
        if create(&mut program, source.as_ptr(), ptr::null(), 0, ptr::null(), ptr::null()) != 0 {
            return Err(Code::InvalidValue.because("hiprtc could not create a program"));
        }
        let result = match compile(program, options.len() as c_int, options.as_ptr()) {
            0 => output(program, "hiprtcGetCode"),
            status => output(program, "hiprtcGetProgramLog").and_then(|log| {
                let log = String::from_utf8_lossy(&log).replace('\0', "");
                Err(Code::InvalidImage.because(format!("hiprtc failed with status {status}\n{log}")))
            }),
        };
        destroy(&mut program);
        result
    }
}

/// Reads a program's code or log through `getter` and its twin that gives the size.
unsafe fn output(program: Program, getter: &str) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the program is live, and the buffer has the size that hiprtc asks for, and room for a NUL.
    unsafe {
        function::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{getter}Size"))?(
            program, &mut size,
        );
        let mut bytes = vec![0; size + 1];
        function::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?(program, bytes.as_mut_ptr());
        bytes.truncate(size);
        Ok(bytes)
    }
}

unsafe fn function<T>(name: &str) -> Result<Symbol<T>> {
    static HIPRTC: LazyLock<Result<Library>> = LazyLock::new(|| {
        // Deep binding keeps the real library from calling the double's functions of the same names.
        // SAFETY: hiprtc's initialisers need no card.
        unsafe { Library::open(Some(&settings()?.hiprtc), RTLD_NOW | libc::RTLD_DEEPBIND) }
            .map_err(|error| Code::NotInitialized.because(error))
    });
    let library = HIPRTC.as_ref().map_err(Clone::clone)?;
    // SAFETY: the caller gives the function's true type.
    unsafe { library.get(name.as_bytes()) }.map_err(|error| Code::NotInitialized.because(error))
}

//! A thin client of HIP, and the means to run a test under `scripts/on-amd`.

use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, ptr, thread};

use libloading::Library;

pub const INVALID_VALUE: c_int = 1;
pub const OUT_OF_MEMORY: c_int = 2;
pub const ILLEGAL_ADDRESS: c_int = 700;
pub const LAUNCH_FAILURE: c_int = 719;

const INSIDE: &str = "HIP_DOUBLE_TEST_INSIDE";

pub static HIP: LazyLock<Library> = LazyLock::new(|| {
    let path = Path::new(&env::var_os("ROCM_PATH").unwrap()).join("lib/libamdhip64.so");
    // SAFETY: the double has no initialisers.
    unsafe { Library::new(path) }.unwrap()
});

/// Calls a function of HIP and gives its status. Every argument is an integer or a pointer.
macro_rules! hip {
    ($name:ident($($argument:expr),*)) => {{
        type Function = unsafe extern "C" fn($(hip!(@word $argument)),*) -> std::ffi::c_int;
        // SAFETY: on x86-64 each such argument fills one register or stack slot, and tests pass valid ones.
        unsafe {
            let function = $crate::hip::HIP.get::<Function>(stringify!($name).as_bytes()).unwrap();
            function($($argument as usize),*)
        }
    }};
    (@word $argument:expr) => { usize };
}
pub(crate) use hip;

pub fn script(name: &str) -> Command {
    Command::new(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../scripts").join(name))
}

pub fn is_on_amd() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Runs `body` with these cards, by starting the calling test again in a process of its own.
/// Gives what that process wrote to standard error; inside it, does not return.
pub fn on_amd(cards: &str, body: impl FnOnce()) -> String {
    on_amd_with(cards, &[], body)
}

pub fn on_amd_with(cards: &str, variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    const PASSED: i32 = 42;
    if is_on_amd() {
        body();
        std::process::exit(PASSED);
    }
    let output = script("on-amd")
        .arg(cards)
        .arg(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(INSIDE, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(PASSED), "{messages}");
    messages
}

/// Runs `body` with each card as the current one.
pub fn on_each(cards: &str, body: impl Fn(&str)) -> String {
    on_amd(cards, || {
        for (index, target) in cards.split(',').enumerate() {
            assert_eq!(hip!(hipSetDevice(index)), 0);
            body(target);
        }
    })
}

#[track_caller]
pub fn assert_mentions(messages: &str, wanted: &str) {
    assert!(messages.contains(wanted), "no {wanted:?} in:\n{messages}");
}

pub fn allocate(bytes: usize) -> usize {
    let mut address = 0usize;
    assert_eq!(hip!(hipMalloc(&raw mut address, bytes)), 0);
    address
}

pub fn upload<T>(values: &[T]) -> usize {
    let address = allocate(size_of_val(values));
    assert_eq!(hip!(hipMemcpyHtoDAsync(address, values.as_ptr(), size_of_val(values), 0)), 0);
    address
}

pub fn download<T: Default + Clone>(address: usize, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    assert_eq!(hip!(hipMemcpyDtoHAsync(values.as_mut_ptr(), address, count * size_of::<T>(), 0)), 0);
    values
}

/// Gives the code, or the compiler's log.
pub fn compile(source: &str) -> Result<Vec<u8>, String> {
    let (source, mut program, mut size) = (CString::new(source).unwrap(), 0usize, 0usize);
    assert_eq!(hip!(hiprtcCreateProgram(&raw mut program, source.as_ptr(), 0, 0, 0, 0)), 0);
    let options = [c"--std=c++17".as_ptr(), c"-O3".as_ptr()];
    let result = if hip!(hiprtcCompileProgram(program, options.len(), options.as_ptr())) == 0 {
        assert_eq!(hip!(hiprtcGetCodeSize(program, &raw mut size)), 0);
        let mut code = vec![0u8; size];
        assert_eq!(hip!(hiprtcGetCode(program, code.as_mut_ptr())), 0);
        Ok(code)
    } else {
        assert_eq!(hip!(hiprtcGetProgramLogSize(program, &raw mut size)), 0);
        let mut log = vec![0u8; size];
        assert_eq!(hip!(hiprtcGetProgramLog(program, log.as_mut_ptr())), 0);
        Err(String::from_utf8(log).unwrap())
    };
    assert_eq!(hip!(hiprtcDestroyProgram(&raw mut program)), 0);
    result
}

/// A kernel on the current card, and how to launch it.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub function: usize,
    pub blocks: u32,
    pub threads: u32,
    pub shared: u32,
    pub stream: usize,
}

impl Kernel {
    pub fn new(threads: u32, parameters: &str, body: &str) -> Self {
        let source =
            format!(r#"extern "C" __global__ void __launch_bounds__({threads}) test({parameters}) {{"#);
        let code = compile(&format!("{source}\n{body}\n}}")).unwrap_or_else(|log| panic!("{log}"));
        let (mut module, mut function) = (0usize, 0usize);
        assert_eq!(hip!(hipModuleLoadData(&raw mut module, code.as_ptr())), 0);
        assert_eq!(hip!(hipModuleGetFunction(&raw mut function, module, c"test".as_ptr())), 0);
        Self { function, blocks: 1, threads, shared: 0, stream: 0 }
    }

    pub fn launch(self, arguments: &[usize]) -> c_int {
        let Self { function, blocks, threads, shared, stream } = self;
        let pointers: Vec<_> = arguments.iter().map(ptr::from_ref).collect();
        hip!(hipModuleLaunchKernel(
            function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            shared,
            stream,
            pointers.as_ptr(),
            0
        ))
    }

    /// Launches, and gives the status of the wait for the result.
    pub fn run(self, arguments: &[usize]) -> c_int {
        assert_eq!(self.launch(arguments), 0);
        hip!(hipStreamSynchronize(self.stream))
    }

    /// Runs with a fresh buffer before the other arguments, and reads that buffer back.
    pub fn output<T: Default + Clone>(self, count: usize, inputs: &[usize]) -> Vec<T> {
        let output = allocate(count * size_of::<T>());
        assert_eq!(self.run(&[&[output], inputs].concat()), 0);
        download(output, count)
    }
}

//! Turns a signal raised by a kernel into a return to its scheduler. Other signals keep their handlers.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{mem, ptr};

use super::abi::{Block, Thread};
use super::fiber::swap;

const SIGNALS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];

static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();
static HOST_THREAD: AtomicU64 = AtomicU64::new(0);
static WATCH: AtomicPtr<Watch> = AtomicPtr::new(ptr::null_mut());

#[derive(Clone, Copy)]
pub struct Trap {
    pub signal: c_int,
    /// `None` when the processor names no address, as for a misaligned vector.
    pub address: Option<usize>,
}

pub struct Watch {
    pub block: *mut Block,
    pub scheduler: *mut Thread,
    pub trap: Option<Trap>,
}

/// Runs `work`, during which a fault in one of the block's threads fills `trap` and resumes the scheduler.
///
/// # Safety
/// `watch` and its pointers must be valid throughout, and only one call may be under way.
pub unsafe fn watching<T>(watch: *mut Watch, work: impl FnOnce() -> T) -> T {
    PREVIOUS.get_or_init(|| SIGNALS.map(install));
    WATCH.store(watch, Relaxed);
    // SAFETY: `pthread_self` has no preconditions.
    HOST_THREAD.store(unsafe { libc::pthread_self() }, Relaxed);
    let result = work();
    HOST_THREAD.store(0, Relaxed);
    result
}

fn install(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `handle` has the signature that SA_SIGINFO asks for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, &mut previous);
        previous
    }
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `info` and `context`. The watch is valid while its thread is set.
    unsafe {
        let watch = WATCH.load(Relaxed);
        if HOST_THREAD.load(Relaxed) != libc::pthread_self()
            || (*(*watch).block).running == (*watch).scheduler
        {
            // Not a kernel's doing. The instruction runs again, and faults under the former handler.
            match PREVIOUS.get().zip(SIGNALS.iter().position(|&known| known == signal)) {
                Some((previous, index)) => libc::sigaction(signal, &previous[index], ptr::null_mut()),
                None => libc::signal(signal, libc::SIG_DFL) as c_int,
            };
            return;
        }
        let address = ((*info).si_code != libc::SI_KERNEL).then(|| (*info).si_addr() as usize);
        (*watch).trap = Some(Trap { signal, address });
        // Return into `swap`, on the free part of the scheduler's stack, since the thread's may be full.
        let stack = (*(*watch).scheduler).stack as i64;
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        registers[libc::REG_RIP as usize] = swap as *const () as i64;
        registers[libc::REG_RSP as usize] = stack;
        registers[libc::REG_RDI as usize] = &raw mut (*(*(*watch).block).running).stack as i64;
        registers[libc::REG_RSI as usize] = stack;
    }
}

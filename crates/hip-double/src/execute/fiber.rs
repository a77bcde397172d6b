//! Stacks for a block's threads, and the switch between them.

use std::arch::naked_asm;
use std::io;

use crate::card::MAX_THREADS;
use crate::memory::{PAGE, Reservation};

/// With its guard page, an odd number of pages, which spreads the stacks over the cache's sets.
const STACK_SIZE: usize = 64 * PAGE;
const SAVED_REGISTERS: usize = 6;

/// Saves this stack's pointer at `from`, and resumes the stack `to`.
#[unsafe(naked)]
pub unsafe extern "C" fn swap(from: *mut usize, to: usize) {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp",
        "mov rsp, rsi",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        // `ret` would be mispredicted every time; this jump goes where the last lane's went.
        "pop rax; jmp rax",
    )
}

pub struct Stacks {
    tops: Vec<usize>,
    _reservation: Reservation,
}

impl Stacks {
    pub fn new() -> io::Result<Self> {
        let (count, stride) = (MAX_THREADS as usize, PAGE + STACK_SIZE);
        let reservation = Reservation::new(count * stride)?;
        let top = |thread: usize| {
            // Each top has its own place within a page, or all would compete for one set of the L1 cache.
            Ok(reservation.open(thread * stride + PAGE, STACK_SIZE)? + STACK_SIZE - thread * 5 * 64 % PAGE)
        };
        Ok(Self { tops: (0..count).map(top).collect::<io::Result<_>>()?, _reservation: reservation })
    }

    /// Gives a stack pointer that enters `start`, which must never return, when it is resumed.
    pub fn prepare(&self, thread: usize, start: unsafe extern "C" fn()) -> usize {
        // Two words down, so that `start` finds the stack aligned as after a call.
        let entry = self.tops[thread] - 16;
        // SAFETY: the word is inside this thread's stack.
        unsafe { (entry as *mut usize).write(start as usize) };
        entry - 8 * SAVED_REGISTERS
    }
}

//! Threads that stay awake between the layers of a model.
//!
//! A decoded token is hundreds of jobs of some microseconds each, less than it takes to wake a thread.
//! The caller works too, and waits only for tasks that have begun, never for a worker to turn up. So on a
//! busy machine the pool slows to the speed of one thread, where a barrier would stall.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::memory::{self, Disjoint};
use crate::scoped::with_setting;

/// How long a waiting thread keeps its core to itself.
const SPIN: Duration = Duration::from_micros(50);
/// How long it stays awake, giving way to any thread that wants the core.
const AWAKE: Duration = Duration::from_millis(1);

static BOARD: Board = Board {
    job: AtomicPtr::new(std::ptr::null_mut()),
    unclaimed: AtomicIsize::new(0),
    unfinished: AtomicUsize::new(0),
    threads: AtomicUsize::new(0),
};

/// Whoever holds this lock may post a job. A worker that cannot be started is not missed.
static WORKERS: LazyLock<Mutex<Vec<Thread>>> = LazyLock::new(|| {
    memory::keep_freed_activations();
    let spawn =
        |index| thread::Builder::new().name(format!("portfire-cpu-{index}")).spawn(move || work(index)).ok();
    Mutex::new(
        (1..rayon::current_num_threads()).filter_map(spawn).map(|worker| worker.thread().clone()).collect(),
    )
});

#[repr(align(128))]
struct Board {
    job: AtomicPtr<Job<'static>>,
    /// Goes below zero when threads race for the last task.
    unclaimed: AtomicIsize,
    unfinished: AtomicUsize,
    /// That may take part, the caller among them. The others fall asleep.
    threads: AtomicUsize,
}

struct Job<'a> {
    tasks: usize,
    task: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

thread_local! {
    static SPARED: Cell<usize> = const { Cell::new(0) };
}

/// As many as rayon has, so that `RAYON_NUM_THREADS` limits both, less those that this caller spares.
pub fn threads() -> usize {
    let all = rayon::current_num_threads();
    all - SPARED.get().min(all / 2)
}

/// The jobs of `work` leave so many `cores`, or at most half, to other busy threads. A worker that loses its core to
/// one of those in the middle of a task holds its job up for milliseconds.
pub fn sparing<T>(cores: usize, work: impl FnOnce() -> T) -> T {
    with_setting(&SPARED, cores, work)
}

/// Calls `task` once with each index below `tasks`. While the workers serve another caller, this one
/// works alone.
pub fn run(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks <= 1 {
        return (0..tasks).for_each(task);
    }
    let workers = match WORKERS.try_lock() {
        Ok(workers) => workers,
        Err(TryLockError::WouldBlock | TryLockError::Poisoned(_)) => return (0..tasks).for_each(task),
    };
    let job = Job { tasks, task, panic: Mutex::new(None) };
    BOARD.job.store((&raw const job).cast_mut().cast(), Relaxed);
    BOARD.unfinished.store(tasks, Relaxed);
    BOARD.threads.store(threads(), Relaxed);
    BOARD.unclaimed.store(tasks as isize, Release);
    workers.iter().take(tasks.min(threads()) - 1).for_each(Thread::unpark);
    run_unclaimed();
    // Sleeping frees this core for a worker that lost its own in the middle of a task.
    wait_until(|| BOARD.unfinished.load(Acquire) == 0, || thread::sleep(SPIN));
    drop(workers);
    if let Ok(Some(panic)) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}

/// Calls `task` with each chunk of `out`, and the index of the chunk's first element.
pub fn run_chunks<T: Send>(out: &mut [T], chunk: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let len = out.len();
    let out = Disjoint::new(out);
    run(len.div_ceil(chunk), &|index| {
        let start = index * chunk;
        // SAFETY: each index comes once, and chunks do not overlap.
        task(start, unsafe { out.slice(start..len.min(start + chunk)) });
    });
}

fn work(index: usize) {
    loop {
        wait_until(|| BOARD.unclaimed.load(Relaxed) > 0 && index < BOARD.threads.load(Relaxed), thread::park);
        run_unclaimed();
    }
}

fn run_unclaimed() {
    while let ticket @ 1.. = BOARD.unclaimed.fetch_sub(1, Acquire) {
        // SAFETY: a ticket is an unfinished task of the posted job, which `run` keeps until none is left.
        let job = unsafe { &*BOARD.job.load(Relaxed) };
        let outcome = catch_unwind(AssertUnwindSafe(|| (job.task)(job.tasks - ticket as usize)));
        if let Err(panic) = outcome
            && let Ok(mut slot) = job.panic.lock()
        {
            slot.get_or_insert(panic);
        }
        BOARD.unfinished.fetch_sub(1, Release);
    }
}

fn wait_until(ready: impl Fn() -> bool, sleep: impl Fn()) {
    let mut since = None;
    while !ready() {
        match since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => std::hint::spin_loop(),
            waited if waited < AWAKE => thread::yield_now(),
            _ => {
                sleep();
                since = None;
            }
        }
    }
}

/// Values enough to be worth another thread's while.
const TASK_VALUES: usize = 1 << 14;

/// The number of rows of `width` values that make a task.
pub fn task_rows(width: usize) -> usize {
    TASK_VALUES.div_ceil(width)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_each_task_runs_once(tasks: usize) {
        let mut counts = vec![0; 3 * tasks];
        run_chunks(&mut counts, 3, |start, chunk| chunk.iter_mut().for_each(|count| *count += start + 1));
        assert!(counts.iter().enumerate().all(|(index, &count)| count == index / 3 * 3 + 1));
    }

    #[test]
    fn serves_more_callers_than_there_are_cores() {
        thread::scope(|scope| {
            for _ in 0..4 * threads() {
                scope.spawn(|| (0..2000).for_each(|round| assert_each_task_runs_once(round % 40)));
            }
        });
    }

    #[test]
    fn a_task_may_start_a_job() {
        run(8, &|_| assert_each_task_runs_once(8));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let panic = catch_unwind(|| run(64, &|index| assert!(index != 40, "task 40"))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"task 40"));
        assert!(!WORKERS.is_poisoned());
        assert_each_task_runs_once(64);
    }
}

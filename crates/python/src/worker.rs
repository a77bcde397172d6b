//! A model stays on the thread that loaded it. Python's threads send it work, and wait without the GIL.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

use portfire_engine::Result;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{Error, logs};

/// How soon Ctrl-C is seen.
const PATIENCE: Duration = Duration::from_millis(50);
/// A main thread's, under Linux.
const STACK_BYTES: usize = 8 << 20;

type Task<M> = Box<dyn FnOnce(&mut M) + Send>;

pub struct Worker<M> {
    /// `None` only while it is dropped.
    running: Option<(Sender<Task<M>>, JoinHandle<()>)>,
    process: u32,
    /// Ends every call, since a stream that was never read may outlive its model.
    is_closing: Arc<AtomicBool>,
}

impl<M: 'static> Worker<M> {
    /// Gives the name of the model's device too. Loading cannot be broken off: after Ctrl-C it ends unseen.
    pub fn start(
        py: Python,
        load: impl FnOnce() -> Result<M> + Send + 'static,
        device: fn(&M) -> String,
    ) -> PyResult<(Self, String)> {
        logs::start();
        let ((tasks, queue), (report, outcome)) = (channel::<Task<M>>(), channel());
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || match load() {
            Ok(mut model) => {
                report.send(Ok(device(&model))).ok();
                queue.into_iter().for_each(|task| task(&mut model));
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        let device = wait(py, &Mutex::new(outcome))?;
        Ok((
            Self { running: Some((tasks, thread)), process: process::id(), is_closing: Arc::default() },
            device,
        ))
    }

    /// Calls run one at a time, in order.
    pub fn submit(
        &self,
        work: impl FnOnce(&mut M, &Caller) -> Result<Vec<u8>> + Send + 'static,
    ) -> PyResult<Job> {
        let (tasks, _) =
            self.running.as_ref().filter(|_| self.process == process::id()).ok_or_else(|| {
                Error::new_err("a model does not survive a fork: start processes with the `spawn` method")
            })?;
        let ((events, heard), is_cancelled) = (channel(), Arc::new(AtomicBool::new(false)));
        let caller =
            Caller { events, is_cancelled: is_cancelled.clone(), is_closing: self.is_closing.clone() };
        let task = move |model: &mut M| {
            if caller.tell("").is_continue() {
                caller.events.send(work(model, &caller).map(Event::Done)).ok();
            }
        };
        // If the thread has died, the job's first wait says so.
        tasks.send(Box::new(task)).ok();
        Ok(Job { events: Mutex::new(heard), is_cancelled })
    }
}

impl<M> Drop for Worker<M> {
    /// Waits until the model's memory is free, and so before the interpreter unloads a driver.
    fn drop(&mut self) {
        match self.running.take() {
            Some((tasks, thread)) if self.process == process::id() => {
                self.is_closing.store(true, Ordering::Relaxed);
                drop(tasks);
                thread.join().ok();
            }
            forked => mem::forget(forked),
        }
    }
}

enum Event {
    Text(String),
    Done(Vec<u8>),
}

pub struct Caller {
    events: Sender<Result<Event>>,
    is_closing: Arc<AtomicBool>,
    is_cancelled: Arc<AtomicBool>,
}

impl Caller {
    /// Hands over any new text, and says whether to go on.
    pub fn tell(&self, text: &str) -> ControlFlow<()> {
        if !text.is_empty() {
            self.events.send(Ok(Event::Text(text.into()))).ok();
        }
        if self.is_cancelled.load(Ordering::Relaxed) || self.is_closing.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// A call that has been queued.
#[pyclass(frozen)]
pub struct Job {
    events: Mutex<Receiver<Result<Event>>>,
    is_cancelled: Arc<AtomicBool>,
}

#[pymethods]
impl Job {
    /// A piece of text, or at last the bytes of the result.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(match wait(py, &self.events)? {
            Event::Text(text) => text.into_pyobject(py)?.into_any(),
            Event::Done(bytes) => PyByteArray::new(py, &bytes).into_any(),
        })
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn wait<T: Send>(py: Python, events: &Mutex<Receiver<Result<T>>>) -> PyResult<T> {
    loop {
        let event =
            py.detach(|| events.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(PATIENCE));
        logs::deliver(py)?;
        match event {
            Ok(Err(portfire_engine::Error::Input(message))) => return Err(PyValueError::new_err(message)),
            Ok(event) => return event.map_err(|error| Error::new_err(error.to_string())),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new_err(
                    "internal fault: the `portfire` logger has its cause, at level DEBUG",
                ));
            }
        }
    }
}

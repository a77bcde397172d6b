//! A call that a model is working on. Python's threads wait for it without the GIL.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use portfire_engine::Result;
use portfire_engine::worker::Worker;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{Error, logs};

/// How soon Ctrl-C is seen.
pub const PATIENCE: Duration = Duration::from_millis(50);

pub enum Event {
    Text(String),
    Done(Vec<u8>),
}

/// Waits a little for the next event. Dropping it cancels the call.
type Poll = Box<dyn FnMut() -> Result<Option<Event>> + Send>;

#[pyclass(frozen)]
pub struct Job(Mutex<Option<Poll>>);

impl Job {
    pub fn new(poll: impl FnMut() -> Result<Option<Event>> + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(poll))))
    }

    fn poll(&self) -> MutexGuard<'_, Option<Poll>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Job {
    /// A piece of text, or at last the bytes of the result.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let cancelled = || Err(portfire_engine::Error::Input("the call was cancelled".into()));
        Ok(match wait(py, || self.poll().as_mut().map_or_else(cancelled, |poll| poll()))? {
            Event::Text(text) => text.into_pyobject(py)?.into_any(),
            Event::Done(bytes) => PyByteArray::new(py, &bytes).into_any(),
        })
    }

    fn cancel(&self) {
        self.poll().take();
    }
}

/// Loading cannot be broken off: after Ctrl-C it ends unseen.
pub fn load<T: Send + 'static>(py: Python, load: impl FnOnce() -> Result<T> + Send + 'static) -> PyResult<T> {
    logs::start();
    let (report, outcome) = channel();
    std::thread::Builder::new().spawn(move || drop(report.send(load())))?;
    wait(py, move || receive(&outcome))
}

/// A model that takes one call at a time.
pub struct InTurn<M> {
    /// Ends every call, so that the worker need not wait for one as it is dropped.
    is_closing: Arc<AtomicBool>,
    worker: Worker<M>,
}

impl<M: 'static> InTurn<M> {
    /// Gives the name of the model's device too.
    pub fn load(
        py: Python,
        model: impl FnOnce() -> Result<M> + Send + 'static,
        device: fn(&M) -> String,
    ) -> PyResult<(Self, String)> {
        let described =
            move || model().map(|model| (device(&model), model)).map(|(device, model)| (model, device));
        let (worker, device) = load(py, || Worker::start(described, |_| false))?;
        Ok((Self { is_closing: Arc::default(), worker }, device))
    }

    /// `work` is to ask, now and then, whether to go on.
    pub fn submit(
        &self,
        work: impl FnOnce(&mut M, &dyn Fn() -> ControlFlow<()>) -> Result<Vec<u8>> + Send + 'static,
    ) -> PyResult<Job> {
        let ((report, outcome), interest, is_closing) = (channel(), Arc::new(()), self.is_closing.clone());
        let job = Arc::downgrade(&interest);
        let goes_on = move || {
            let is_wanted = job.strong_count() > 0 && !is_closing.load(Ordering::Relaxed);
            if is_wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        self.worker
            .send(move |model| drop(report.send(work(model, &goes_on).map(Event::Done))))
            .map_err(raise)?;
        Ok(Job::new(move || {
            let _held = &interest;
            receive(&outcome)
        }))
    }
}

impl<M> Drop for InTurn<M> {
    fn drop(&mut self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }
}

fn receive<T>(outcome: &Receiver<Result<T>>) -> Result<Option<T>> {
    match outcome.recv_timeout(PATIENCE) {
        Ok(outcome) => outcome.map(Some),
        Err(RecvTimeoutError::Timeout) => Ok(None),
        Err(RecvTimeoutError::Disconnected) => Err(portfire_engine::Error::Device(
            "internal fault: the `portfire` logger has its cause, at level DEBUG".into(),
        )),
    }
}

fn wait<T: Send>(py: Python, mut poll: impl FnMut() -> Result<Option<T>> + Send) -> PyResult<T> {
    loop {
        let event = py.detach(&mut poll);
        logs::deliver(py)?;
        match event.map_err(raise)? {
            Some(event) => return Ok(event),
            None => py.check_signals()?,
        }
    }
}

pub fn raise(error: portfire_engine::Error) -> PyErr {
    match error {
        portfire_engine::Error::Input(message) => PyValueError::new_err(message),
        error => Error::new_err(error.to_string()),
    }
}

//! The native half of the Python module. `python/portfire` is the public half, and checks the types.

mod arguments;
mod logs;
mod worker;

use std::ffi::OsString;
use std::path::PathBuf;

use portfire_engine::{Audio, Completion, Engine, Transcriber, interruptible};
use portfire_text::Message;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};

use worker::{Job, Worker};

pyo3::create_exception!(
    portfire,
    Error,
    PyRuntimeError,
    "A model, a device or an input that cannot be used."
);

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::{Embedder, Error, Job, Llm, Whisper, run_command, search_packages};
}

/// Runs the `portfire` command. `restart` starts it again, in another process.
#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>, restart: Vec<OsString>) -> u8 {
    portfire_cli::restart_with(restart);
    py.detach(|| portfire_cli::run(arguments))
}

#[pyfunction]
fn search_packages(folders: Vec<PathBuf>) {
    portfire_devices::search_python_packages(folders);
}

#[pyclass(frozen)]
struct Llm {
    worker: Worker<Engine>,
    #[pyo3(get)]
    device: String,
}

#[derive(FromPyObject)]
enum Prompt {
    Text(String),
    /// Each turn's role and content.
    Turns(Vec<(String, String)>),
}

impl Prompt {
    fn encode(self, engine: &Engine) -> portfire_engine::Result<Vec<u32>> {
        let message = |(role, content)| Message::new(role, content);
        match self {
            Self::Text(text) => engine.encode(&text),
            Self::Turns(turns) => engine.encode_chat(&turns.into_iter().map(message).collect::<Vec<_>>()),
        }
    }
}

#[pymethods]
impl Llm {
    #[new]
    fn new(model: String, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = arguments::options(keywords)?;
        let (worker, device) =
            Worker::start(keywords.py(), move || Engine::load(&model, &options), Engine::device)?;
        Ok(Self { worker, device })
    }

    /// Its result is a JSON list of completions.
    fn generate(&self, prompts: Vec<Prompt>, keywords: &Bound<PyDict>) -> PyResult<Job> {
        let settings = arguments::settings(keywords)?;
        self.worker.submit(move |engine, caller| {
            let prompts = prompts.into_iter().map(|prompt| prompt.encode(engine));
            let prompts = prompts.collect::<Result<Vec<_>, _>>()?;
            let replies = interruptible::generate(engine, &prompts, &settings, |text| caller.tell(text))?;
            Ok(replies.iter().map(describe).collect::<Value>().to_string().into())
        })
    }
}

fn describe(Completion { text, tokens, finish_reason, .. }: &Completion) -> Value {
    json!({"text": text, "tokens": tokens, "finish_reason": finish_reason})
}

#[pyclass(frozen)]
struct Whisper {
    worker: Worker<Transcriber>,
    #[pyo3(get)]
    device: String,
}

#[derive(FromPyObject)]
enum Recording {
    File(PathBuf),
    Samples(PyBuffer<f32>),
}

#[pymethods]
impl Whisper {
    #[new]
    fn new(model: String, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = arguments::options(keywords)?;
        let (worker, device) =
            Worker::start(keywords.py(), move || Transcriber::load(&model, &options), Transcriber::device)?;
        Ok(Self { worker, device })
    }

    /// Its result is the transcript, as JSON.
    fn transcribe(&self, recording: Recording, keywords: &Bound<PyDict>) -> PyResult<Job> {
        let settings = arguments::transcribe_settings(keywords)?;
        let audio = match recording {
            Recording::File(path) => Audio::file(path),
            Recording::Samples(samples) => Audio::samples(samples.to_vec(keywords.py())?),
        };
        self.worker.submit(move |transcriber, caller| {
            let transcript = interruptible::transcribe(transcriber, audio, &settings, || caller.tell(""))?;
            Ok(json!(transcript).to_string().into())
        })
    }
}

#[pyclass(frozen)]
struct Embedder {
    worker: Worker<portfire_engine::Embedder>,
    #[pyo3(get)]
    device: String,
}

#[pymethods]
impl Embedder {
    #[new]
    fn new(model: String, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = arguments::options(keywords)?;
        let load = move || portfire_engine::Embedder::load(&model, &options);
        let (worker, device) = Worker::start(keywords.py(), load, portfire_engine::Embedder::device)?;
        Ok(Self { worker, device })
    }

    /// Its result is the vectors, end to end.
    fn embed(&self, texts: Vec<String>) -> PyResult<Job> {
        self.worker.submit(move |embedder, caller| {
            let vectors = interruptible::embed(embedder, &texts, || caller.tell(""))?;
            Ok(bytemuck::cast_slice(&vectors.concat()).into())
        })
    }
}

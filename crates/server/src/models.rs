//! The models that a server offers, and which of them a request means.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use portfire_chat::TextModel;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::state::Server;

pub struct Model {
    pub name: String,
    pub work: Work,
}

pub enum Work {
    Generate(Arc<TextModel>),
    Embed(TextReader),
    Transcribe,
}

/// Turns a text, with its number for errors, into tokens.
pub type TextReader = Box<dyn Fn(&str, usize) -> std::result::Result<Vec<u32>, String> + Send + Sync>;

pub struct Named<T> {
    pub name: String,
    /// Its place among the models of its kind.
    pub number: usize,
    pub inner: T,
}

#[derive(Default)]
pub struct Models {
    names: Vec<String>,
    pub generators: Vec<Arc<Named<Arc<TextModel>>>>,
    embedders: Vec<Arc<Named<TextReader>>>,
    transcribers: Vec<Arc<Named<()>>>,
}

impl Models {
    pub fn new(given: Vec<Model>) -> Self {
        fn add<T>(kind: &mut Vec<Arc<Named<T>>>, name: String, inner: T) {
            kind.push(Arc::new(Named { name, number: kind.len(), inner }));
        }
        let mut models = Self::default();
        for Model { name, work } in given {
            models.names.push(name.clone());
            match work {
                Work::Generate(generator) => add(&mut models.generators, name, generator),
                Work::Embed(reader) => add(&mut models.embedders, name, reader),
                Work::Transcribe => add(&mut models.transcribers, name, ()),
            }
        }
        models
    }

    pub fn generator(&self, name: Option<&str>) -> Result<Arc<Named<Arc<TextModel>>>> {
        self.pick(&self.generators, name, "generates text")
    }

    pub fn embedder(&self, name: Option<&str>) -> Result<Arc<Named<TextReader>>> {
        self.pick(&self.embedders, name, "embeds texts")
    }

    pub fn transcriber(&self, name: Option<&str>) -> Result<Arc<Named<()>>> {
        self.pick(&self.transcribers, name, "transcribes")
    }

    /// Clients often have a vendor's name built in, so the only model of a kind answers to any unknown one.
    fn pick<T>(&self, kind: &[Arc<Named<T>>], name: Option<&str>, work: &str) -> Result<Arc<Named<T>>> {
        let is_known = self.names.iter().any(|known| Some(known.as_str()) == name);
        let found =
            kind.iter().find(|model| Some(model.name.as_str()) == name || (kind.len() == 1 && !is_known));
        found.cloned().ok_or_else(|| {
            let names: Vec<&str> = kind.iter().map(|model| model.name.as_str()).collect();
            not_found(match names[..] {
                [] => format!("this server has no model that {work}"),
                _ => format!("`model` must name one that {work}: {}", names.join(", ")),
            })
        })
    }
}

fn not_found(message: String) -> Error {
    Error::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
}

/// With the fields of both APIs. The date of a model's making is not known.
fn description(models: &Models, name: &str) -> Value {
    let context = models.generators.iter().find(|model| model.name == name).map(|model| model.inner.context);
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "portfire", "max_model_len": context,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "max_input_tokens": context,
    })
}

pub async fn list(State(server): State<Arc<Server>>) -> Json<Value> {
    let names = &server.models.names;
    let data: Vec<Value> = names.iter().map(|name| description(&server.models, name)).collect();
    Json(
        json!({"object": "list", "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last()}),
    )
}

pub async fn describe(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Json<Value>> {
    if !server.models.names.contains(&name) {
        return Err(not_found(format!("the models are {}", server.models.names.join(", "))));
    }
    Ok(Json(description(&server.models, &name)))
}

//! The models that a server offers, and which of them a request means.

use std::sync::{Arc, OnceLock};

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use portfire_text::{ChatTemplate, Defaults, Tokenizer};
use serde_json::{Value, json};

use crate::chat::{Dialect, Masks};
use crate::error::{Error, Result, require};
use crate::limits::MAX_BYTES_PER_TOKEN;
use crate::state::Server;

pub struct Model {
    pub name: String,
    pub work: Work,
}

pub enum Work {
    Generate(Box<Generator>),
    Embed(TextReader),
    Transcribe,
}

/// Turns a text, with its number for errors, into tokens.
pub type TextReader = Box<dyn Fn(&str, usize) -> std::result::Result<Vec<u32>, String> + Send + Sync>;

/// All of a language model but its weights.
pub struct Generator {
    /// Or why there is none.
    tokenizer: std::result::Result<Tokenizer, String>,
    dialect: Option<Dialect>,
    pub(crate) defaults: Defaults,
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
    /// Made when first needed, since it takes a second or so.
    masks: OnceLock<Result<Masks>>,
}

impl Generator {
    pub fn new(
        tokenizer: std::result::Result<Tokenizer, String>,
        template: Option<ChatTemplate>,
        defaults: Defaults,
        context: usize,
        vocabulary: usize,
    ) -> Self {
        Self {
            tokenizer,
            dialect: template.map(Dialect::new),
            defaults,
            context,
            vocabulary,
            masks: OnceLock::new(),
        }
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .as_ref()
            .map_err(|_| Error::bad("this model has no usable tokenizer; give it token ids"))
    }

    pub(crate) fn dialect(&self) -> Result<&Dialect> {
        let advice = "use /v1/completions, or start the server with --chat-template";
        self.dialect.as_ref().ok_or_else(|| Error::bad(format!("this model has no chat template; {advice}")))
    }

    pub(crate) fn masks(&self) -> Result<&Masks> {
        let make = || Masks::new(self.tokenizer()?, self.vocabulary, &self.defaults.stop_tokens);
        self.masks.get_or_init(make).as_ref().map_err(Error::clone)
    }

    pub(crate) fn check_text(&self, text: &str) -> Result<()> {
        self.check_bytes(text.len())
    }

    pub(crate) fn check_bytes(&self, bytes: usize) -> Result<()> {
        let context = self.context;
        if bytes > MAX_BYTES_PER_TOKEN * context {
            return Err(too_long(format!("{bytes} bytes, for a context of {context} tokens")));
        }
        Ok(())
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        require!(!tokens.is_empty(), "the prompt is empty");
        if tokens.len() > self.context {
            return Err(too_long(format!("{} tokens > {} maximum", tokens.len(), self.context)));
        }
        tokens.iter().try_for_each(|&token| self.check_token(token))
    }

    pub(crate) fn check_token(&self, token: u32) -> Result<()> {
        let vocabulary = self.vocabulary;
        require!(
            (token as usize) < vocabulary,
            "token id {token} is outside the vocabulary of {vocabulary} tokens"
        );
        Ok(())
    }
}

/// In the words and with the code that make agents shorten their conversation.
fn too_long(sizes: String) -> Error {
    Error::bad(format!("prompt is too long: {sizes}")).with_code("context_length_exceeded")
}

pub struct Named<T> {
    pub name: String,
    /// Its place among the models of its kind.
    pub number: usize,
    pub inner: T,
}

#[derive(Default)]
pub struct Models {
    names: Vec<String>,
    pub generators: Vec<Arc<Named<Generator>>>,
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
                Work::Generate(generator) => add(&mut models.generators, name, *generator),
                Work::Embed(reader) => add(&mut models.embedders, name, reader),
                Work::Transcribe => add(&mut models.transcribers, name, ()),
            }
        }
        models
    }

    pub fn generator(&self, name: Option<&str>) -> Result<Arc<Named<Generator>>> {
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

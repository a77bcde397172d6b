//! Chat templates: from a conversation to the prompt that the model was trained on.

mod jinja;
mod literal;
mod methods;

use std::path::Path;

use portfire_formats::Checkpoint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::{read_object, read_template};
use crate::named_tokens::{self, NamedTokens};
use crate::{Error, Result, Tokenizer};

const BUILT_IN: [(&str, &str); 4] = [
    ("chatml", include_str!("builtin/chatml.jinja")),
    ("llama2", include_str!("builtin/llama2.jinja")),
    ("llama3", include_str!("builtin/llama3.jinja")),
    ("mistral", include_str!("builtin/mistral.jinja")),
];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant`, or another that the model's template knows.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A turn in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier reply of the model's.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// All that a template can be told. Messages and tools have the shapes that `transformers` takes.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub thinking: Option<bool>,
}

impl From<&[Message]> for Conversation {
    fn from(messages: &[Message]) -> Self {
        Self {
            messages: messages.iter().map(|message| serde_json::json!(message)).collect(),
            ..Self::default()
        }
    }
}

/// A Jinja chat template, with the special tokens of the model that it serves.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Source,
    tokens: NamedTokens,
    /// `transformers` leaves BOS to the template. Templates in GGUF files, and ours, may rely on the tokenizer.
    may_omit_bos: bool,
    /// `None` leaves the choice to the template.
    thinking: Option<bool>,
}

#[derive(Clone, Debug)]
struct Source {
    /// Where the template is from, for error messages.
    origin: String,
    text: String,
}

impl ChatTemplate {
    /// The template that `choice` names, a built-in one or a Jinja file; otherwise the model's own, if any.
    ///
    /// A fault in the model's own template shows only on rendering, so that raw prompts still work.
    pub fn load(checkpoint: &Checkpoint, choice: Option<&str>) -> Result<Option<Self>> {
        let source = match (choice, checkpoint.metadata(), checkpoint.folder()) {
            (Some(choice), ..) => Some(Source::chosen(choice)?),
            (None, Some(metadata), _) => metadata
                .string("tokenizer.chat_template")
                .map(|text| Source { origin: "the GGUF file".into(), text: text.into() }),
            (None, None, Some(folder)) => Source::in_folder(folder)?,
            (None, None, None) => None,
        };
        let Some(source) = source.filter(|source| !source.text.trim().is_empty()) else { return Ok(None) };
        let tokens = match (checkpoint.metadata(), checkpoint.folder()) {
            (Some(metadata), _) => named_tokens::from_gguf(metadata)?,
            (None, Some(folder)) => named_tokens::from_folder(folder)?,
            (None, None) => NamedTokens::new(),
        };
        let may_omit_bos = checkpoint.metadata().is_some() || choice.and_then(built_in).is_some();
        Ok(Some(Self { source, tokens, may_omit_bos, thinking: None }))
    }

    /// Sets `enable_thinking`, with which models such as Qwen 3 reason before they answer, or do not.
    ///
    /// It is an error if the switch makes no difference to the prompt.
    pub fn with_thinking(self, enabled: bool) -> Result<Self> {
        let prompt =
            |on| self.render_all(&Conversation { thinking: Some(on), ..[Message::user("Hello")][..].into() });
        if prompt(true)? == prompt(false)? {
            return Err(Error::NoThinkingSwitch { origin: self.source.origin });
        }
        Ok(Self { thinking: Some(enabled), ..self })
    }

    pub fn thinking(&self) -> Option<bool> {
        self.thinking
    }

    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// The conversation as text, ending where the assistant's reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_all(&messages.into())
    }

    pub fn render_all(&self, conversation: &Conversation) -> Result<String> {
        jinja::render(&self.source, &self.tokens, conversation, conversation.thinking.or(self.thinking))
    }

    /// The tokens of [`render`](Self::render). BOS is never doubled.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_rendered(tokenizer, &self.render(messages)?)
    }

    pub fn encode_rendered(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<Vec<u32>> {
        let tokens = tokenizer.encode_verbatim(prompt)?;
        Ok(if self.may_omit_bos { tokenizer.with_bos(tokens) } else { tokens })
    }
}

fn built_in(name: &str) -> Option<&'static str> {
    BUILT_IN.iter().find(|(known, _)| *known == name).map(|&(_, text)| text)
}

impl Source {
    fn chosen(choice: &str) -> Result<Self> {
        if let Some(text) = built_in(choice) {
            return Ok(Self { origin: format!("Portfire ({choice})"), text: text.into() });
        }
        let text = read_template(Path::new(choice))?.ok_or_else(|| Error::UnknownTemplate {
            choice: choice.into(),
            built_in: BUILT_IN.map(|(name, _)| name).join(", "),
        })?;
        let source = Self { origin: choice.into(), text };
        if source.text.trim().is_empty() {
            return Err(source.error("it is empty"));
        }
        jinja::check(&source)?;
        Ok(source)
    }

    fn in_folder(folder: &Path) -> Result<Option<Self>> {
        if let Some(text) = read_template(&folder.join("chat_template.jinja"))? {
            return Ok(Some(Self { origin: "chat_template.jinja".into(), text }));
        }
        for file in ["tokenizer_config.json", "chat_template.json"] {
            let Some(entry) = read_object(&folder.join(file))?.remove("chat_template") else { continue };
            let text = default_template(&entry).ok_or_else(|| Error::Template {
                origin: file.into(),
                reason: "it is neither a string nor a list with a template named \"default\"".into(),
            })?;
            return Ok(Some(Self { origin: file.into(), text: text.into() }));
        }
        Ok(None)
    }

    fn error(&self, reason: impl Into<String>) -> Error {
        Error::Template { origin: self.origin.clone(), reason: reason.into() }
    }
}

fn default_template(entry: &Value) -> Option<&str> {
    match entry {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        Value::Object(named) => named.get("default")?.as_str(),
        _ => entry.as_str(),
    }
}

//! Where a model keeps its chat templates.

use std::path::Path;

use portfire_formats::Checkpoint;
use portfire_formats::gguf::{Fields, Metadata};
use serde_json::Value;

use crate::files::{read_object, read_template};
use crate::jinja::{self, Failure};
use crate::{Error, Result};

const BUILT_IN: [(&str, &str); 4] = [
    ("chatml", include_str!("builtin/chatml.jinja")),
    ("llama2", include_str!("builtin/llama2.jinja")),
    ("llama3", include_str!("builtin/llama3.jinja")),
    ("mistral", include_str!("builtin/mistral.jinja")),
];

const GGUF_KEY: &str = "tokenizer.chat_template";
const GGUF_KEY_FOR_TOOLS: &str = "tokenizer.chat_template.tool_use";

#[derive(Clone, Debug)]
pub struct Source {
    /// Where the template is from, for error messages.
    pub origin: String,
    pub text: String,
    /// The one named `tool_use`, which takes its place when there are tools.
    pub for_tools: Option<String>,
}

pub fn built_in(name: &str) -> Option<&'static str> {
    BUILT_IN.iter().find(|(known, _)| *known == name).map(|&(_, text)| text)
}

impl Source {
    pub fn find(checkpoint: &Checkpoint, choice: Option<&str>) -> Result<Option<Self>> {
        let source = match (choice, checkpoint.metadata(), checkpoint.folder()) {
            (Some(choice), ..) => Some(Self::chosen(choice)?),
            (None, Some(metadata), _) => Self::in_gguf(metadata),
            (None, None, Some(folder)) => Self::in_folder(folder)?,
            (None, None, None) => None,
        };
        Ok(source.filter(|source| !source.text.trim().is_empty()))
    }

    fn chosen(choice: &str) -> Result<Self> {
        if let Some(text) = built_in(choice) {
            return Ok(Self { origin: format!("Portfire ({choice})"), text: text.into(), for_tools: None });
        }
        let text = read_template(Path::new(choice))?.ok_or_else(|| Error::UnknownTemplate {
            choice: choice.into(),
            built_in: BUILT_IN.map(|(name, _)| name).join(", "),
        })?;
        let source = Self { origin: choice.into(), text, for_tools: None };
        if source.text.trim().is_empty() {
            return Err(source.error(Failure::Fault("it is empty".into())));
        }
        jinja::check(&source.text).map_err(|failure| source.error(failure))?;
        Ok(source)
    }

    fn in_gguf(metadata: &Metadata) -> Option<Self> {
        let for_tools = metadata.string(GGUF_KEY_FOR_TOOLS).map(String::from);
        Some(Self { origin: "the GGUF file".into(), text: metadata.string(GGUF_KEY)?.into(), for_tools })
    }

    fn in_folder(folder: &Path) -> Result<Option<Self>> {
        if let Some(text) = read_template(&folder.join("chat_template.jinja"))? {
            let for_tools = read_template(&folder.join("additional_chat_templates/tool_use.jinja"))?;
            return Ok(Some(Self { origin: "chat_template.jinja".into(), text, for_tools }));
        }
        for file in ["tokenizer_config.json", "chat_template.json"] {
            let Some(entry) = read_object(&folder.join(file))?.remove("chat_template") else { continue };
            let text = entry.as_str().or(named(&entry, "default")).ok_or_else(|| Error::Template {
                origin: file.into(),
                reason: "it is neither a string nor a list with a template named \"default\"".into(),
            })?;
            let for_tools = named(&entry, "tool_use").map(String::from);
            return Ok(Some(Self { origin: file.into(), text: text.into(), for_tools }));
        }
        Ok(None)
    }

    pub fn state_in_gguf(&self, fields: &mut Fields) {
        fields.set(GGUF_KEY, self.text.as_str());
        if let Some(text) = &self.for_tools {
            fields.set(GGUF_KEY_FOR_TOOLS, text.as_str());
            fields.set("tokenizer.chat_templates", vec!["tool_use"]);
        }
    }

    pub fn error(&self, failure: Failure) -> Error {
        match failure {
            Failure::Raised(message) => Error::Conversation(message),
            Failure::Fault(reason) => Error::Template { origin: self.origin.clone(), reason },
        }
    }
}

fn named<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    match entry {
        Value::Array(all) => all.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        _ => entry.get(name)?.as_str(),
    }
}

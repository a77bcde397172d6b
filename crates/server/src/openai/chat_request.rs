//! The body of `/v1/chat/completions`.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::chat::{Call, Chat, Choice, Role, Tool, Turn};
use crate::error::{Error, Result, require};
use crate::replies::Options;

#[derive(Deserialize)]
pub struct Request {
    messages: Vec<Message>,
    max_completion_tokens: Option<usize>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    tools: Option<Vec<Function<Tool>>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    response_format: Option<ResponseFormat>,
    reasoning_effort: Option<String>,
    chat_template_kwargs: Option<TemplateArguments>,
    functions: Option<IgnoredAny>,
    audio: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Message {
    role: Role,
    content: Option<Content>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Function<Called>>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of parts")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize)]
struct ContentPart {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
}

#[derive(Deserialize)]
struct Function<T> {
    id: Option<String>,
    function: T,
}

#[derive(Deserialize)]
struct Called {
    name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

#[derive(Deserialize)]
struct TemplateArguments {
    enable_thinking: Option<bool>,
}

impl Request {
    pub fn split(self, mut options: Options) -> Result<(Chat, Options)> {
        require!(self.functions.is_none(), "`functions` is not supported; use `tools`");
        require!(self.audio.is_none(), "replies as audio are not supported");
        options.max_tokens = self.max_completion_tokens.or(options.max_tokens);
        options.logprobs = (self.logprobs == Some(true)).then_some(self.top_logprobs.unwrap_or(0));
        let switch = self.chat_template_kwargs.and_then(|arguments| arguments.enable_thinking);
        let chat = Chat {
            turns: self.messages.into_iter().map(Message::turn).collect::<Result<_>>()?,
            opening: String::new(),
            tools: self.tools.into_iter().flatten().map(|tool| tool.function).collect(),
            choice: self.tool_choice.as_ref().map_or(Ok(Choice::Auto), choice)?,
            allows_one_call: self.parallel_tool_calls == Some(false),
            schema: match self.response_format {
                None | Some(ResponseFormat::Text) => None,
                Some(ResponseFormat::JsonSchema { json_schema: NamedSchema { schema: Some(schema) } }) => {
                    Some(schema)
                }
                Some(_) => Some(json!({"type": "object"})),
            },
            thinking: switch.or(self.reasoning_effort.map(|effort| effort != "none")),
            usual_thinking: None,
        };
        Ok((chat, options))
    }
}

fn choice(value: &Value) -> Result<Choice> {
    match (value.as_str(), value["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(Choice::Auto),
        (Some("none"), _) => Ok(Choice::None),
        (Some("required"), _) => Ok(Choice::Any),
        (_, Some(name)) => Ok(Choice::Named(name.into())),
        _ => Err(Error::bad("`tool_choice` must be auto, none, required or one function")),
    }
}

impl Message {
    fn turn(self) -> Result<Turn> {
        let text_of = |ContentPart { kind, text }| {
            text.ok_or_else(|| Error::bad(format!("only text is supported in a message, not `{kind}`")))
        };
        let text = match self.content {
            None => String::new(),
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(text_of).collect::<Result<Vec<_>>>()?.join("\n")
            }
        };
        let call = |Function { id, function: Called { name, arguments } }| {
            // Templates take an object. Text that is none reaches them as it is.
            let arguments = match arguments.as_str() {
                Some("") => json!({}),
                Some(text) => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
                None => arguments,
            };
            Call { id: id.unwrap_or_default(), name, arguments }
        };
        Ok(Turn {
            role: self.role,
            text,
            reasoning: self.reasoning_content,
            calls: self.tool_calls.into_iter().flatten().map(call).collect(),
            call_id: self.tool_call_id.unwrap_or_default(),
        })
    }
}

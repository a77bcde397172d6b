//! The body of `/v1/messages`.

use portfire_text::Wishes;
use serde::Deserialize;
use serde_json::Value;

use crate::chat::{Call, Chat, Choice, Role, Tool, Turn};
use crate::error::{Error, Result, require};
use crate::replies::Options;

#[derive(Deserialize)]
pub struct Request {
    pub model: Option<String>,
    pub stream: Option<bool>,
    pub max_tokens: Option<usize>,
    messages: Vec<Message>,
    system: Option<Content>,
    stop_sequences: Option<Vec<String>>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<usize>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize)]
struct Message {
    role: Role,
    content: Content,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of well-formed blocks")]
enum Content {
    Text(String),
    Blocks(Vec<Block>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Content>,
        is_error: Option<bool>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct ToolChoice {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct OutputConfig {
    format: Option<OutputFormat>,
}

#[derive(Deserialize)]
struct OutputFormat {
    schema: Value,
}

impl Request {
    pub fn options(&mut self) -> Options {
        let Self { temperature, top_k, top_p, max_tokens, .. } = *self;
        let wishes = Wishes { temperature, top_k, top_p, ..Wishes::default() };
        Options {
            max_tokens,
            wishes,
            stop: self.stop_sequences.take().unwrap_or_default(),
            ..Options::default()
        }
    }

    pub fn chat(self) -> Result<Chat> {
        require!(!self.messages.is_empty(), "`messages` is empty");
        let mut chat = Chat { tools: self.tools.unwrap_or_default(), ..Chat::default() };
        require!(
            chat.tools.iter().all(|tool| tool.parameters.is_some()),
            "each tool needs an `input_schema`: tools that run on the server are not supported"
        );
        let system = self.system.map(|content| Message { role: Role::System, content });
        for Message { role, content } in system.into_iter().chain(self.messages) {
            chat.turns.extend(content.turns(role)?);
        }
        // The reply goes on from a last turn of the assistant's.
        let begun = chat.turns.pop_if(|turn| turn.role == Role::Assistant && turn.calls.is_empty());
        chat.opening = begun.map(|turn| turn.text).unwrap_or_default();
        if let Some(ToolChoice { kind, name, disable_parallel_tool_use }) = self.tool_choice {
            chat.allows_one_call = disable_parallel_tool_use == Some(true);
            chat.choice = match (kind.as_str(), name) {
                ("auto", _) => Choice::Auto,
                ("none", _) => Choice::None,
                ("any", _) => Choice::Any,
                ("tool", Some(name)) => Choice::Named(name),
                _ => {
                    return Err(Error::bad("`tool_choice` must be auto, none, any, or a tool with its name"));
                }
            };
        }
        chat.thinking = self.thinking.map(|thinking| thinking.kind != "disabled");
        chat.usual_thinking = Some(false);
        chat.schema = self.output_config.and_then(|config| Some(config.format?.schema));
        Ok(chat)
    }
}

impl Content {
    /// A turn for each tool's result, and then one for all else.
    fn turns(self, role: Role) -> Result<Vec<Turn>> {
        let blocks = match self {
            Self::Text(text) => vec![Block::Text { text }],
            Self::Blocks(blocks) => blocks,
        };
        let (mut turns, mut texts, mut own) = (Vec::new(), Vec::new(), Turn { role, ..Turn::default() });
        for block in blocks {
            match block {
                Block::Text { text } => texts.push(text),
                Block::Thinking { thinking } => own.reasoning = Some(thinking),
                Block::RedactedThinking => {}
                Block::ToolUse { id, name, input } => own.calls.push(Call { id, name, arguments: input }),
                Block::ToolResult { tool_use_id, content, is_error } => {
                    let parts = content.map_or(Ok(Vec::new()), |content| content.turns(Role::Tool))?;
                    let mut text = String::from(if is_error == Some(true) { "Error: " } else { "" });
                    text.extend(parts.into_iter().map(|part| part.text));
                    turns.push(Turn { role: Role::Tool, text, call_id: tool_use_id, ..Turn::default() });
                }
                Block::Other => return Err(Error::bad("only text, thinking and tool blocks are supported")),
            }
        }
        if !texts.is_empty() || !own.calls.is_empty() {
            turns.push(Turn { text: texts.join("\n"), ..own });
        }
        Ok(turns)
    }
}

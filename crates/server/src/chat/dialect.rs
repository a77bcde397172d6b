//! What a model's chat template can do by itself, and what has to be written out for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;

use portfire_text::{ChatTemplate, Conversation};
use serde_json::{Value, json};

use super::calls::Format;
use super::parser::{Parser, THINKING};
use super::{Call, Chat, Role, Tool, Turn};
use crate::error::{Result, require};

pub struct Dialect {
    pub template: ChatTemplate,
    /// `None` where the template has tools in a format that is not supported.
    pub(super) format: Option<Format>,
    /// Whether the template lists the tools and shows their results; and whether it shows earlier calls.
    takes_tools: bool,
    writes_calls: bool,
    /// The tags around reasoning.
    thinking: Option<[&'static str; 2]>,
}

impl Dialect {
    pub fn new(template: ChatTemplate) -> Self {
        let text = template.text();
        let thinking = THINKING.into_iter().find(|tags| tags.iter().any(|tag| text.contains(tag)));
        let takes_tools = text.contains("tools") && Self::lists_tools(&template);
        let format = if takes_tools { Format::of(text) } else { Some(Format::Qwen) };
        Self {
            format,
            takes_tools,
            writes_calls: takes_tools && text.contains("tool_calls"),
            thinking,
            template,
        }
    }

    fn lists_tools(template: &ChatTemplate) -> bool {
        let tool = Tool { name: "a_probing_tool".into(), description: None, parameters: None, strict: None };
        let messages = vec![json!({"role": "user", "content": "Hello"})];
        let prompt =
            template.render_all(&Conversation { messages, tools: vec![describe(&tool)], thinking: None });
        prompt.is_ok_and(|prompt| prompt.contains(&tool.name))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        require!(
            chat.tools.is_empty() || self.format.is_some(),
            "this model's format of tool calls is not supported"
        );
        let (mut turns, mut tools) =
            (chat.turns.clone(), chat.tools.iter().map(describe).collect::<Vec<_>>());
        if !self.takes_tools {
            spell_out_tools(&mut turns, &take(&mut tools));
        }
        // Many templates demand that the roles alternate.
        turns.dedup_by(|next, kept| {
            let joins = next.role == kept.role && next.role != Role::Tool && kept.calls.is_empty();
            if joins {
                kept.text = join(take(&mut kept.text), &next.text);
                kept.calls.append(&mut next.calls);
            }
            joins
        });
        let messages = turns.iter().map(|turn| self.message(turn)).collect();
        let thinking = chat.thinking.or(self.template.thinking()).or(chat.usual_thinking);
        Ok(self.template.render_all(&Conversation { messages, tools, thinking })?)
    }

    fn message(&self, turn: &Turn) -> Value {
        let mut message = json!({"role": turn.role, "content": turn.text});
        if let Some(reasoning) = &turn.reasoning {
            message["reasoning_content"] = json!(reasoning);
        }
        if turn.role == Role::Tool {
            message["tool_call_id"] = self.id(&turn.call_id).into();
        }
        match self.format {
            _ if turn.calls.is_empty() => {}
            Some(format) if !self.writes_calls => {
                message["content"] = join(turn.text.clone(), &format.write(&turn.calls)).into()
            }
            _ => {
                let call = |Call { id, name, arguments }: &Call| json!({"id": self.id(id), "type": "function", "function": {"name": name, "arguments": arguments}});
                message["tool_calls"] = turn.calls.iter().map(call).collect();
            }
        }
        message
    }

    /// Mistral's templates take only ids of nine letters and digits.
    fn id(&self, id: &str) -> String {
        if !matches!(self.format, Some(Format::Mistral | Format::MistralList)) {
            return id.into();
        }
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        format!("{:09x}", hasher.finish() >> 28)
    }

    pub fn parser(&self, chat: &Chat, prompt: &str) -> Parser {
        let format = self.format.filter(|_| !chat.tools.is_empty());
        let parser = Parser::for_chat(format, self.thinking, chat.allows_one_call);
        match self.thinking {
            Some([open, _]) if prompt.trim_end().ends_with(open) => parser.within_reasoning(),
            Some([_, close]) if prompt.trim_end().ends_with(close) => {
                Parser::for_chat(format, None, chat.allows_one_call)
            }
            _ if !chat.opening.is_empty() => parser.within_text(),
            _ => parser,
        }
    }
}

fn describe(tool: &Tool) -> Value {
    let parameters =
        tool.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}).into());
    let description = tool.description.as_deref().unwrap_or_default();
    json!({"type": "function", "function": {"name": tool.name, "description": description, "parameters": parameters}})
}

/// For a template that knows nothing of tools: they go in the system message, and their results in the user's.
fn spell_out_tools(turns: &mut Vec<Turn>, tools: &[Value]) {
    for turn in turns.iter_mut().filter(|turn| turn.role == Role::Tool) {
        (turn.role, turn.text) = (Role::User, format!("<tool_response>\n{}\n</tool_response>", turn.text));
    }
    if !tools.is_empty() {
        let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let example = r#"{"name": NAME, "arguments": JSON_OBJECT}"#;
        let text = format!(
            "You can call these tools:\n{list}To call one, write:\n<tool_call>\n{example}\n</tool_call>"
        );
        let place = turns.iter().take_while(|turn| turn.role == Role::System).count();
        turns.insert(place, Turn { role: Role::System, text, ..Turn::default() });
    }
}

fn join(first: String, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    first + gap + second
}

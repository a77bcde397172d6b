//! A conversation as any caller gives it, and its way to a prompt.

use portfire_text::Message;

use crate::error::{Error, Result, require};
use crate::{Constraint, Form, Parser, Prompt, RawJson, TextModel};

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    #[default]
    User,
    Assistant,
    Tool,
    /// One that only the model's template knows.
    #[serde(skip)]
    Other(String),
}

impl Role {
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Turn {
    pub role: Role,
    pub text: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool's turn answers.
    pub call_id: String,
}

impl TryFrom<&Message> for Turn {
    type Error = Error;

    fn try_from(message: &Message) -> Result<Self> {
        let mut known = [Role::System, Role::User, Role::Assistant, Role::Tool].into_iter();
        let call = |portfire_text::Call { id, name, arguments }: &portfire_text::Call| {
            let refuse =
                |error| Error::bad(format!("the arguments of a call to `{name}` are not JSON: {error}"));
            Ok(Call {
                id: id.clone(),
                name: name.clone(),
                arguments: RawJson::parse(arguments).map_err(refuse)?,
            })
        };
        Ok(Self {
            role: known
                .find(|role| role.name() == message.role)
                .unwrap_or_else(|| Role::Other(message.role.clone())),
            text: message.content.clone(),
            reasoning: message.reasoning.clone(),
            calls: message.calls.iter().map(call).collect::<Result<_>>()?,
            call_id: message.call_id.clone().unwrap_or_default(),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: RawJson,
}

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    #[serde(alias = "input_schema")]
    pub parameters: Option<RawJson>,
    pub strict: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Choice {
    #[default]
    Auto,
    None,
    Any,
    Named(String),
}

#[derive(Default)]
pub struct Chat {
    pub turns: Vec<Turn>,
    /// Text that the reply is to continue.
    pub opening: String,
    pub tools: Vec<Tool>,
    pub choice: Choice,
    pub allows_one_call: bool,
    /// What a reply that calls no tool must be.
    pub form: Option<Form>,
    pub thinking: Option<bool>,
    /// The API's own default, where neither the request nor `--thinking` says.
    pub usual_thinking: Option<bool>,
}

impl Chat {
    /// The prompt's tokens, and a parser for what follows them.
    pub fn encode(&mut self, model: &TextModel) -> Result<(Vec<u32>, Parser)> {
        require!(!self.turns.is_empty(), "`messages` is empty");
        require!(self.tools.iter().all(|tool| !tool.name.is_empty()), "a tool has an empty name");
        match &self.choice {
            Choice::None => self.tools.clear(),
            Choice::Any => require!(!self.tools.is_empty(), "`tool_choice` needs `tools`"),
            Choice::Named(name) => {
                require!(
                    self.tools.iter().any(|tool| tool.name == *name),
                    "`tool_choice` names none of the tools"
                );
            }
            Choice::Auto => {}
        }
        let (tokenizer, dialect) = (model.tokenizer()?, model.dialect()?);
        model.check_bytes(self.bytes())?;
        let prompt = dialect.template.prompt(tokenizer, dialect.conversation(self)?)?;
        let text = prompt.to_string();
        model.check_text(&text)?;
        Ok((dialect.template.encode_prompt(tokenizer, &prompt)?, dialect.parser(self, &text)))
    }

    /// Of all but reasoning, which templates mostly leave out.
    fn bytes(&self) -> usize {
        let calls = self.turns.iter().flat_map(|turn| &turn.calls);
        let tools = self.tools.iter().flat_map(|tool| {
            [Some(&*tool.name), tool.description.as_deref(), tool.parameters.as_ref().map(RawJson::get)]
        });
        let texts = self.turns.iter().flat_map(|turn| [&*turn.text, &turn.call_id]).chain([&*self.opening]);
        let calls = calls.flat_map(|call| [&*call.id, &call.name, call.arguments.get()]);
        texts.chain(calls).chain(tools.flatten()).map(str::len).sum()
    }

    pub fn prompt(mut self, model: &TextModel) -> Result<Prompt> {
        let (tokens, parser) = self.encode(model)?;
        model.check_tokens(&tokens)?;
        Ok(Prompt { constraint: Constraint::new(model, &self, &parser)?, tokens, parser })
    }
}

//! From a conversation to its tokens, with what is to read and to restrain the reply.

use crate::error::{Result, require};
use crate::{Chat, Choice, Constraint, Parser, RawJson, TextModel};

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub parser: Parser,
    pub constraint: Option<Constraint>,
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
        let constraint = Constraint::new(|| model.masks(), model.tokenizer()?, &self, &parser)?;
        Ok(Prompt { constraint, tokens, parser })
    }
}

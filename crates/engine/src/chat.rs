//! A conversation that keeps within the context.

use std::ops::ControlFlow;

use portfire_text::Message;

use crate::{Completion, Engine, Result, Settings};

/// The turns so far. The engine keeps their keys and values, so a new turn prefills only its own tokens.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    system: Option<Message>,
    /// The user's and the assistant's, in turn.
    turns: Vec<Message>,
}

impl Chat {
    /// With no system message.
    pub fn new() -> Self {
        Self::default()
    }

    /// With instructions, which stay when old turns are dropped.
    pub fn with_system(system: impl Into<String>) -> Self {
        Self { system: Some(Message::system(system)), turns: Vec::new() }
    }

    /// Says `text`, and streams the reply as [`Engine::chat`] does. If the conversation has outgrown the
    /// context, its oldest turns are dropped, with a warning in the log. An error leaves it as it was.
    pub fn say(
        &mut self,
        engine: &Engine,
        text: &str,
        settings: &Settings,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let question = Message::user(text);
        let room_for_reply = settings.max_tokens.unwrap_or(usize::MAX).min(engine.context() / 4);
        let mut dropped = 0;
        let (messages, length) = loop {
            let messages: Vec<Message> =
                self.system.iter().chain(&self.turns[dropped..]).chain([&question]).cloned().collect();
            let length = settings.conversation(&messages)?.encode(&engine.facts.text)?.0.len();
            if length + room_for_reply <= engine.context() || dropped == self.turns.len() {
                break (messages, length);
            }
            dropped += 2;
        };
        if dropped > 0 && length <= engine.context() {
            let (turns, context) = (dropped / 2, engine.context());
            let oldest = if turns == 1 { "turn".into() } else { format!("{turns} turns") };
            log::warn!("dropped the oldest {oldest} to fit the context of {context} tokens");
        }

        let completion = engine.chat(&messages, settings, on_text)?;
        self.turns.drain(..dropped);
        self.turns.extend([question, completion.message()]);
        Ok(completion)
    }
}

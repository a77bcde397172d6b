//! `/v1/chat/completions`.

use std::collections::HashSet;
use std::slice::from_ref;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use portfire_chat::{Call, Part, TextModel, Update};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Shape, chat_request, finish_reason, respond, spell};
use crate::error::Result;
use crate::models::Named;
use crate::replies::{self};
use crate::request::{Body, Common};
use crate::state::{Server, off_thread};

pub async fn answer(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    let (chat, Common { model, delivery, options, template_arguments, .. }) =
        off_thread(|| chat_request::read(body)).await?;
    let model = server.models.generator(model.as_deref())?;
    template_arguments.check(&model.inner)?;
    let shape = Choices {
        model: model.clone(),
        has_logprobs: options.reply.logprobs.is_some(),
        begun: HashSet::new(),
    };
    let replies =
        replies::start(server, model.clone(), options, 1, |model| Ok(vec![chat.prompt(model)?])).await?;
    respond(delivery, &model.name, replies, shape).await
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    message: Value,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<Ranked>,
    refusal: (),
}

#[derive(Serialize)]
struct Ranked {
    #[serde(flatten)]
    sampled: Logprob,
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize)]
struct Logprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

struct Choices {
    model: Arc<Named<Arc<TextModel>>>,
    has_logprobs: bool,
    begun: HashSet<usize>,
}

impl Choices {
    fn logprobs(&self, updates: &[Update]) -> Option<Logprobs> {
        let entry = |&(token, logprob): &(u32, f32)| {
            let bytes = spell(&self.model.inner, token);
            Logprob { token: String::from_utf8_lossy(&bytes).into(), logprob: logprob.into(), bytes }
        };
        let content = updates.iter().filter_map(|update| {
            let sampled = update.sampled.as_ref()?;
            let top_logprobs = sampled.most_likely.iter().map(entry).collect();
            Some(Ranked { sampled: entry(&(sampled.token, sampled.logprob?)), top_logprobs })
        });
        self.has_logprobs.then(|| Logprobs { content: content.collect(), refusal: () })
    }
}

/// Only the fields that `updates` add to. A reply's calls all come in its last update.
fn message(updates: &[Update], is_delta: bool) -> Value {
    let (mut reasoning, mut text, mut calls) = (String::new(), String::new(), Vec::new());
    for part in updates.iter().flat_map(|update| &update.parts) {
        match part {
            Part::Reasoning(more) => reasoning += more,
            Part::Text(more) => text += more,
            Part::Call(Call { id, name, arguments }) => {
                let function = json!({"name": name, "arguments": arguments.to_string()});
                let mut call = json!({"id": id, "type": "function", "function": function});
                if is_delta {
                    call["index"] = calls.len().into();
                }
                calls.push(call);
            }
        }
    }
    let mut message = json!({});
    if !is_delta {
        message = json!({"role": "assistant", "content": calls.is_empty().then_some(""), "refusal": null});
    }
    for (key, text) in [("reasoning_content", reasoning), ("content", text)] {
        if !text.is_empty() {
            message[key] = text.into();
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

impl Shape for Choices {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    type Whole = Choice;
    type Chunk = Value;

    fn whole(&mut self, updates: &[Update]) -> Choice {
        Choice {
            index: updates[0].choice,
            message: message(updates, false),
            logprobs: self.logprobs(updates),
            finish_reason: finish_reason(updates),
        }
    }

    fn chunks(&mut self, update: &Update) -> Vec<Value> {
        let chunk = |delta: Value, logprobs: Option<Logprobs>, end: Option<&str>| json!({"index": update.choice, "delta": delta, "logprobs": logprobs, "finish_reason": end});
        let (updates, mut chunks) = (from_ref(update), Vec::new());
        if self.begun.insert(update.choice) {
            chunks.push(chunk(json!({"role": "assistant", "content": ""}), None, None));
        }
        if !update.parts.is_empty() || (self.has_logprobs && update.sampled.is_some()) {
            chunks.push(chunk(message(updates, true), self.logprobs(updates), None));
        }
        chunks.extend(finish_reason(updates).map(|end| chunk(json!({}), None, Some(end))));
        chunks
    }
}

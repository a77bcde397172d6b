//! Anthropic's `/v1/messages`.

mod request;

use std::convert::Infallible;
use std::mem::discriminant;
use std::sync::Arc;

use async_stream::try_stream;
use axum::Json;
use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use portfire_chat::{Call, End, Part, RawJson, Usage, new_id};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Result, require};
use crate::replies::{self, Replies};
use crate::request::{Body, Common, Delivery};
use crate::state::{Server, off_thread};

/// Not a `Value`, which would round the numbers in a call.
#[derive(Serialize)]
struct Message<'a> {
    #[serde(flatten)]
    head: Value,
    content: Vec<Block<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: &'a RawJson },
}

pub async fn count_tokens(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Value>> {
    let place = server.places(1)?;
    off_thread(move || {
        let ((mut chat, common), _place) = (request::read(body)?, place);
        let model = server.models.generator(common.model.as_deref())?;
        common.template_arguments.check(&model.inner)?;
        Ok(Json(json!({"input_tokens": chat.encode(&model.inner)?.0.len()})))
    })
    .await
}

pub async fn answer(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    let (chat, Common { model, delivery, options, template_arguments, .. }) =
        off_thread(|| request::read(body)).await?;
    require!(options.reply.max_tokens.is_some(), "`max_tokens` is required");
    let model = server.models.generator(model.as_deref())?;
    template_arguments.check(&model.inner)?;
    let replies =
        replies::start(server, model.clone(), options, 1, |model| Ok(vec![chat.prompt(model)?])).await?;
    let mut message = json!({
        "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model.name,
        "stop_reason": null, "stop_sequence": null,
        "usage": describe(Usage { prompt: replies.prompt_tokens, ..Usage::default() }),
    });
    if delivery != Delivery::Whole {
        let events = events(message, replies).map(|data| {
            let data = data.unwrap_or_else(|error| error.for_anthropic());
            Ok::<_, Infallible>(
                Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string()),
            )
        });
        let ping = Event::default().event("ping").data(r#"{"type":"ping"}"#);
        return Ok(Sse::new(events).keep_alive(KeepAlive::new().event(ping)).into_response());
    }
    let mut parts = Vec::new();
    for update in replies.gather().await?.into_iter().flatten() {
        parts.extend(update.parts);
        if let Some((end, usage)) = update.end {
            (message["stop_reason"], message["stop_sequence"]) = stop(end);
            message["usage"] = describe(usage);
        }
    }
    parts.dedup_by(|next, kept| match (next, kept) {
        (Part::Text(more), Part::Text(text)) | (Part::Reasoning(more), Part::Reasoning(text)) => {
            *text += more;
            true
        }
        _ => false,
    });
    Ok(Json(Message { head: message, content: parts.iter().map(block).collect() }).into_response())
}

fn events(message: Value, mut replies: Replies) -> impl Stream<Item = Result<Value>> {
    try_stream! {
        yield json!({"type": "message_start", "message": Message { head: message, content: Vec::new() }});
        // The block that is open, by its first part.
        let (mut index, mut open) = (0, None::<Part>);
        while let Some(update) = replies.updates.next().await.transpose()? {
            for part in update.parts {
                let ends_here = |open: &mut Part| matches!(part, Part::Call(_)) || discriminant(open) != discriminant(&part);
                if open.take_if(ends_here).is_some() {
                    yield json!({"type": "content_block_stop", "index": index});
                    index += 1;
                }
                let (empty, delta) = empty_and_delta(part);
                if open.is_none() {
                    yield json!({"type": "content_block_start", "index": index, "content_block": block(&empty)});
                    open = Some(empty);
                }
                yield json!({"type": "content_block_delta", "index": index, "delta": delta});
            }
            if let Some((end, usage)) = update.end {
                if open.is_some() {
                    yield json!({"type": "content_block_stop", "index": index});
                }
                let (reason, sequence) = stop(end);
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                yield json!({"type": "message_delta", "delta": delta, "usage": describe(usage)});
            }
        }
        yield json!({"type": "message_stop"});
    }
}

fn block(part: &Part) -> Block<'_> {
    match part {
        Part::Reasoning(thinking) => Block::Thinking { thinking, signature: "" },
        Part::Text(text) => Block::Text { text },
        Part::Call(Call { id, name, arguments }) => Block::ToolUse { id, name, input: arguments },
    }
}

fn empty_and_delta(part: Part) -> (Part, Value) {
    match part {
        Part::Reasoning(text) => {
            (Part::Reasoning(String::new()), json!({"type": "thinking_delta", "thinking": text}))
        }
        Part::Text(text) => (Part::Text(String::new()), json!({"type": "text_delta", "text": text})),
        Part::Call(call) => {
            let delta = json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()});
            (Part::Call(Call { arguments: json!({}).into(), ..call }), delta)
        }
    }
}

/// The reason, and the stop string.
fn stop(end: End) -> (Value, Value) {
    match end {
        End::Turn => ("end_turn".into(), Value::Null),
        End::Calls => ("tool_use".into(), Value::Null),
        End::Length => ("max_tokens".into(), Value::Null),
        End::StopString(stop) => ("stop_sequence".into(), stop.into()),
    }
}

/// Here `input_tokens` leaves out those from the cache.
fn describe(Usage { prompt, cached, generated }: Usage) -> Value {
    json!({
        "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}

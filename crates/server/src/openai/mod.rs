//! OpenAI's routes, and what its two kinds of completion share.

pub mod audio;
pub mod chat;
mod chat_request;
pub mod completions;
pub mod embeddings;

use std::collections::BTreeMap;
use std::convert::Infallible;

use async_stream::stream;
use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use portfire_sched::Penalties;
use portfire_text::{Piece, Wishes};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Generator;
use crate::error::{Error, Result};
use crate::replies::{End, Options, Replies, Update, Usage};
use crate::state::{new_id, off_thread, unix_time};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(string) => vec![string],
            Strings::Many(strings) => strings,
        }
    }
}

/// `top_k`, `min_p` and `ignore_eos` are as other local servers have them.
#[derive(Deserialize)]
pub struct Common {
    model: Option<String>,
    n: Option<usize>,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    seed: Option<i64>,
    stop: Option<Strings>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, f32>>,
    ignore_eos: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Common {
    fn options(&mut self) -> Result<Options> {
        let bias =
            self.logit_bias.iter().flatten().map(|(token, &bias)| token.parse().map(|token| (token, bias)));
        let mut penalties = Penalties::default();
        penalties.presence = self.presence_penalty.unwrap_or(0.0);
        penalties.frequency = self.frequency_penalty.unwrap_or(0.0);
        penalties.bias = bias
            .collect::<std::result::Result<_, _>>()
            .map_err(|_| Error::bad("the keys of `logit_bias` must be token ids"))?;
        Ok(Options {
            n: self.n,
            max_tokens: self.max_tokens,
            wishes: Wishes {
                temperature: self.temperature,
                top_k: self.top_k.map(|count| count.max(0) as usize),
                top_p: self.top_p,
                min_p: self.min_p,
                seed: self.seed.map(i64::cast_unsigned),
            },
            penalties,
            stop: self.stop.take().map_or(Vec::new(), Vec::from),
            ignore_eos: self.ignore_eos == Some(true),
            logprobs: None,
        })
    }

    async fn respond<S: Shape>(self, model: &str, replies: Replies, mut shape: S) -> Result<Response> {
        let is_streamed = self.stream == Some(true);
        let object = S::OBJECTS[usize::from(is_streamed)];
        let mut body =
            json!({"id": new_id(S::ID_PREFIX), "object": object, "created": unix_time(), "model": model});
        if is_streamed {
            let includes_usage =
                self.stream_options.is_some_and(|options| options.include_usage == Some(true));
            return Ok(stream(body, includes_usage, replies, shape));
        }
        let replies = replies.gather().await?;
        off_thread(move || {
            let mut usage = Usage::default();
            replies
                .iter()
                .flatten()
                .filter_map(|update| update.end.as_ref())
                .for_each(|(_, own)| usage += *own);
            body["choices"] = replies.iter().map(|updates| shape.whole(updates)).collect();
            body["usage"] = describe(usage);
            Ok(Json(body).into_response())
        })
        .await
    }
}

/// How a kind of completion writes a choice.
trait Shape: Send + 'static {
    const ID_PREFIX: &str;
    /// Of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    fn whole(&mut self, updates: &[Update]) -> Value;
    /// The choice of each chunk that an update makes.
    fn chunks(&mut self, update: &Update) -> Vec<Value>;
}

fn stream(mut chunk: Value, includes_usage: bool, mut replies: Replies, mut shape: impl Shape) -> Response {
    let event = |data: &Value| Event::default().data(data.to_string());
    let events = stream! {
        let mut usage = Usage::default();
        if includes_usage {
            chunk["usage"] = Value::Null;
        }
        while let Some(update) = replies.updates.next().await {
            match update {
                Ok(update) => {
                    update.end.iter().for_each(|(_, own)| usage += *own);
                    for choice in shape.chunks(&update) {
                        chunk["choices"] = vec![choice].into();
                        yield event(&chunk);
                    }
                }
                Err(error) => {
                    yield event(&error.for_openai());
                    return;
                }
            }
        }
        if includes_usage {
            (chunk["choices"], chunk["usage"]) = (json!([]), describe(usage));
            yield event(&chunk);
        }
        yield Event::default().data("[DONE]");
    };
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response()
}

fn describe(Usage { prompt, cached, generated }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}

fn finish_reason(updates: &[Update]) -> Option<&'static str> {
    Some(match updates.last()?.end.as_ref()?.0 {
        End::Turn | End::StopString(_) => "stop",
        End::Calls => "tool_calls",
        End::Length => "length",
    })
}

/// A token as text, and as its bytes.
fn spell(model: &Generator, token: u32) -> (String, Vec<u8>) {
    let bytes = match model.tokenizer().ok().and_then(|tokenizer| tokenizer.piece(token, false).ok()) {
        Some(Piece::Text(bytes)) => bytes,
        Some(Piece::Special(spelling)) => spelling.into(),
        None => Vec::new(),
    };
    (String::from_utf8_lossy(&bytes).into(), bytes)
}

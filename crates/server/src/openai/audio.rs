//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::convert::Infallible;
use std::sync::Arc;

use async_stream::stream;
use axum::Json;
use axum::extract::State;
use axum::extract::multipart::{Multipart, MultipartError, MultipartRejection};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use portfire_audio::subtitles::{VTT_HEADER, srt, vtt};
use portfire_audio::{Audio, Transcript};
use portfire_speech::TranscribeSettings;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::error::{Error, Result, require};
use crate::state::Server;
use crate::{Failure, Job, Transcribe, Transcribed};

const FORMATS: [&str; 5] = ["json", "text", "srt", "vtt", "verbose_json"];
/// For each field but the file.
const MAX_FIELD_BYTES: usize = 16 << 10;

type Form = std::result::Result<Multipart, MultipartRejection>;
type Events = UnboundedReceiver<std::result::Result<Transcribed, Failure>>;

#[derive(Default)]
struct Request {
    audio: Option<Audio>,
    model: Option<String>,
    format: Option<String>,
    is_streamed: bool,
    settings: TranscribeSettings,
}

pub async fn transcribe(State(server): State<Arc<Server>>, form: Form) -> Result<Response> {
    answer(&server, read(form).await?).await
}

pub async fn translate(State(server): State<Arc<Server>>, form: Form) -> Result<Response> {
    let mut request = read(form).await?;
    request.settings.translate = true;
    answer(&server, request).await
}

async fn read(form: Form) -> Result<Request> {
    let refuse = |error: MultipartError| Error::new(error.status(), error.body_text());
    let (mut form, mut request) =
        (form.map_err(|refusal| Error::bad(refusal.body_text()))?, Request::default());
    while let Some(field) = form.next_field().await.map_err(refuse)? {
        let name = field.name().unwrap_or_default().to_owned();
        if name == "file" {
            request.audio = Some(Audio::bytes("the file", field.bytes().await.map_err(refuse)?));
            continue;
        }
        let text = Some(field.text().await.map_err(refuse)?).filter(|text| !text.is_empty());
        require!(
            text.as_ref().is_none_or(|text| text.len() <= MAX_FIELD_BYTES),
            "`{name}` is longer than {MAX_FIELD_BYTES} bytes"
        );
        match name.trim_end_matches("[]") {
            "model" => request.model = text,
            "response_format" => request.format = text,
            "stream" => request.is_streamed = text.is_some_and(|text| text.eq_ignore_ascii_case("true")),
            "language" => request.settings.language = text,
            "prompt" => request.settings.initial_prompt = text,
            "timestamp_granularities" => request.settings.word_timestamps |= text.as_deref() == Some("word"),
            _ => {}
        }
    }
    Ok(request)
}

async fn answer(server: &Server, request: Request) -> Result<Response> {
    let (model, format) =
        (server.models.transcriber(request.model.as_deref())?, request.format.as_deref().unwrap_or("json"));
    require!(FORMATS.contains(&format), "`response_format` must be one of {}", FORMATS.join(", "));
    let audio = request.audio.ok_or_else(|| Error::bad("the form has no `file`"))?;
    let (task, (events, mut received)) =
        (if request.settings.translate { "translate" } else { "transcribe" }, unbounded_channel());
    let job = Transcribe { audio, settings: request.settings, events, place: server.places(1)? };
    server.send(Job::Transcribe(model.number, job))?;
    // Before any header is sent, so that a bad file gets its status.
    let mut event = next(&mut received).await?;
    if request.is_streamed {
        return Ok(stream(event, received));
    }
    let mut transcript = Transcript::default();
    let (language, seconds) = loop {
        match event {
            Transcribed::Segment(segment) => transcript.push(segment),
            Transcribed::End { language, seconds } => break (language, seconds),
        }
        event = next(&mut received).await?;
    };
    let (segments, mut cues) = (transcript.segments.iter(), 0);
    let mut body = json!({"text": transcript.text, "usage": {"type": "duration", "seconds": seconds}});
    match format {
        "text" => return Ok((transcript.text + "\n").into_response()),
        "srt" => {
            return Ok(segments.map(|segment| srt(segment, &mut cues)).collect::<String>().into_response());
        }
        "vtt" => return Ok((VTT_HEADER.to_owned() + &segments.map(vtt).collect::<String>()).into_response()),
        "json" => return Ok(Json(body).into_response()),
        _ => {}
    }
    (body["task"], body["language"], body["duration"]) =
        (task.into(), language.unwrap_or_default().into(), seconds.into());
    let words = segments.clone().flat_map(|segment| &segment.words);
    body["words"] =
        words.map(|word| json!({"word": word.text.trim(), "start": word.start, "end": word.end})).collect();
    body["segments"] = (segments.enumerate())
        .map(|(id, it)| json!({"id": id, "start": it.start, "end": it.end, "text": it.text, "tokens": it.tokens}))
        .collect();
    Ok(Json(body).into_response())
}

async fn next(events: &mut Events) -> Result<Transcribed> {
    Ok(events.recv().await.ok_or_else(Error::stopping)??)
}

fn stream(first: Transcribed, mut events: Events) -> Response {
    let events = stream! {
        let (mut event, mut transcript) = (Ok(first), Transcript::default());
        while let Ok(Transcribed::Segment(segment)) = event {
            let sent = transcript.text.len();
            transcript.push(segment);
            yield json!({"type": "transcript.text.delta", "delta": transcript.text[sent..]});
            event = next(&mut events).await;
        }
        yield event.map_or_else(|error| error.for_openai(), |_| json!({"type": "transcript.text.done", "text": transcript.text}));
    };
    let events = events.map(|data: Value| Ok::<_, Infallible>(Event::default().data(data.to_string())));
    Sse::new(events).keep_alive(KeepAlive::new()).into_response()
}

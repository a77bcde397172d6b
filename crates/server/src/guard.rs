//! Who may call, and how a body is read.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::de::{DeserializeOwned, IgnoredAny};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::bodies;
use crate::error::{Error, Result};
use crate::limits::{MAX_AUDIO_BYTES, MAX_JSON_BYTES};
use crate::state::{Server, Settings, off_thread};

pub fn cors(origins: &[String]) -> CorsLayer {
    let origins = origins.to_vec();
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_allowed(&origins, origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
}

fn is_allowed(origins: &[String], origin: &HeaderValue) -> bool {
    origins.iter().any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/'))
}

pub async fn admit(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version");
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = match check(&server.settings, &request) {
        Ok(()) => bodies::within(server.body_room.clone(), request, |request| next.run(request))
            .await
            .into_response(),
        Err(error) => error.into_response(),
    };
    server.metrics.count(route.as_ref().map_or("other", MatchedPath::as_str), response.status());
    response.extensions().get::<Error>().map(|error| error.respond(is_anthropic)).unwrap_or(response)
}

fn check(settings: &Settings, request: &Request) -> Result<()> {
    let (headers, path) = (request.headers(), request.uri().path());
    // Without CORS headers a page could not read the reply, but it could still have the work done.
    if headers.get(header::ORIGIN).is_some_and(|origin| !is_allowed(&settings.origins, origin)) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "this origin is not among the server's --allow-origin",
        ));
    }
    if let Some(key) = settings.api_key.as_ref().filter(|_| path != "/health") {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let mut offered = bearer.into_iter().chain(text("x-api-key"));
        if !offered.any(|offered| offered.as_bytes().ct_eq(key.as_bytes()).into()) {
            let error = Error::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            return Err(error.with_code("invalid_api_key"));
        }
    }
    let most = if path.starts_with("/v1/audio/") { MAX_AUDIO_BYTES } else { MAX_JSON_BYTES };
    let length =
        headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    if length.is_some_and(|length| length > most as u64) {
        let message = format!("the body is larger than the limit of {} MiB", most >> 20);
        return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(())
}

/// A JSON body, whatever its `Content-Type` says. A fault in it is named by its path, which `serde(flatten)`
/// would lose: so fields that routes share are read from it as a second type.
pub struct Body<T, Shared = IgnoredAny>(pub T, pub Shared);

impl<S: Send + Sync, T, Shared> FromRequest<S> for Body<T, Shared>
where
    T: DeserializeOwned + Send + 'static,
    Shared: DeserializeOwned + Send + 'static,
{
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|refusal| Error::new(refusal.status(), refusal.body_text()))?;
        off_thread(move || Ok(Self(parse(&bytes)?, parse(&bytes)?))).await
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut json = serde_json::Deserializer::from_slice(text);
    let body = serde_path_to_error::deserialize(&mut json).map_err(Error::bad)?;
    json.end().map(|()| body).map_err(Error::bad)
}

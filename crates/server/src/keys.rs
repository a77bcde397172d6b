//! Which client a request is from.

use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};

/// The place of a request's key among the server's.
#[derive(Clone, Copy, Default)]
pub struct Client(pub usize);

/// With no keys, all callers are one client.
pub fn identify(keys: &[String], headers: &HeaderMap) -> Result<Client> {
    if keys.is_empty() {
        return Ok(Client::default());
    }
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let place = |offered: &str| keys.iter().position(|key| offered.as_bytes().ct_eq(key.as_bytes()).into());
    bearer.into_iter().chain(text("x-api-key")).find_map(place).map(Client).ok_or_else(|| {
        Error::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").with_code("invalid_api_key")
    })
}

//! A bound on the memory that all requests' bodies hold together.

use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};

/// Takes from `room` until the response begins. Bytes count as they arrive, so a length that is only claimed takes none.
pub async fn within<F: Future<Output = Response>>(
    room: Arc<Semaphore>,
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Result<Response> {
    // `None` once there was no room.
    let held = Arc::new(Mutex::new(room.clone().try_acquire_many_owned(0).ok()));
    let shared = held.clone();
    let count = move |chunk: std::result::Result<Bytes, axum::Error>| {
        let (chunk, mut held) = (chunk?, shared.lock().expect("nothing panics under it"));
        let more = room.clone().try_acquire_many_owned(chunk.len() as u32).ok();
        *held = held.take().zip(more).map(|(mut held, more)| {
            held.merge(more);
            held
        });
        held.as_ref().map(|_| chunk).ok_or_else(|| axum::Error::new("no room"))
    };
    let response = answer(request.map(|body| Body::from_stream(body.into_data_stream().map(count)))).await;
    let had_room = held.lock().expect("nothing panics under it").take().is_some();
    let message = "other requests hold all the memory for bodies; try again soon";
    had_room.then_some(response).ok_or_else(|| Error::new(StatusCode::TOO_MANY_REQUESTS, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_holds_its_room_until_it_is_answered() {
        let (room, request) = (Arc::new(Semaphore::new(10)), || Request::new(Body::from("123456")));
        let read = async |request: Request| {
            let _ = axum::body::to_bytes(request.into_body(), 99).await;
            Response::default()
        };
        let beside_another = async |first| {
            let response = read(first).await;
            assert_eq!(within(room.clone(), request(), read).await.unwrap_err().status, 429);
            response
        };
        within(room.clone(), request(), beside_another).await.unwrap();
        assert_eq!(room.available_permits(), 10);
    }
}

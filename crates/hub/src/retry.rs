//! Trying again after a failure that may pass.

use std::time::{Duration, SystemTime};

use ureq::http::Response;

use crate::{Error, Result, Retry};

/// The pauses before the attempts that follow the first, where the server names no longer one.
const BACK_OFF_SECONDS: [u64; 5] = [1, 2, 4, 8, 16];
/// The hub counts its limits over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

impl Retry {
    pub(crate) const SOON: Self = Self::After(Duration::ZERO);

    pub(crate) fn of<B>(refusal: &Response<B>) -> Self {
        let status = refusal.status().as_u16();
        if !matches!(status, 408 | 429 | 500 | 502..=504 | 520..=524) {
            return Self::Never;
        }
        let header = |name| refusal.headers().get(name)?.to_str().ok();
        let until_reset = || header("RateLimit").filter(|_| status == 429).and_then(until_reset);
        header("Retry-After").and_then(retry_after).or_else(until_reset).map_or(Self::SOON, Self::After)
    }
}

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// The hub's own way to say it: `"api";r=0;t=55`.
fn until_reset(limit: &str) -> Option<Duration> {
    limit.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok()).map(Duration::from_secs)
}

pub(crate) fn run<T>(sleep: &dyn Fn(Duration), mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for back_off in BACK_OFF_SECONDS.map(Duration::from_secs) {
        match attempt() {
            Err(error @ Error::Fetch { retry: Retry::After(asked), .. }) if asked <= LONGEST_PAUSE => {
                let pause = back_off.max(asked);
                log::warn!("{}; trying again in {} s", error.headline(), pause.as_secs());
                sleep(pause);
            }
            outcome => return outcome,
        }
    }
    attempt()
}

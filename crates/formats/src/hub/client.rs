//! Requests to the hub, and what its refusals mean.
//!
//! These are the requests that `huggingface_hub` makes. The client in `hf-hub` looks for a file's
//! identity in the answer to a GET, where mirrors leave it out, and waits for ever on a dead connection.

use std::io::Read;
use std::time::Duration;

use hf_hub::api::RepoInfo;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Request, Response};

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: u32 = 5;
const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// For the whole list of files.
    pub listing: Duration,
    /// For any one byte of a download.
    pub read: Duration,
}

pub(super) struct Client {
    timeouts: Timeouts,
    endpoint: String,
    token: Option<String>,
    following: Agent,
    /// Stops at a redirect, whose headers describe the file.
    direct: Agent,
}

/// A file of one commit, as the hub describes it.
pub(super) struct Remote {
    url: String,
    pub etag: String,
    /// In hexadecimal. Only large files have one.
    pub sha256: Option<String>,
    pub len: u64,
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>, timeouts: Timeouts) -> Result<Self> {
        // Otherwise the error about a bad header would print the token.
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::model("HF_TOKEN", "or the saved token has characters that no token has"));
        }
        let agent = |redirects| {
            AgentBuilder::new()
                .user_agent(concat!("portfire/", env!("CARGO_PKG_VERSION")))
                .try_proxy_from_env(true)
                .timeout_connect(CONNECT_TIMEOUT)
                .timeout_read(timeouts.read)
                .redirects(redirects)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .build()
        };
        let endpoint = endpoint.trim_end_matches('/').into();
        Ok(Self { timeouts, endpoint, token, following: agent(MAX_REDIRECTS), direct: agent(0) })
    }

    /// The latest commit and its files.
    pub fn listing(&self, name: &str) -> Result<RepoInfo> {
        let request = self.request(
            &self.following,
            "GET",
            &format!("{}/api/models/{name}/revision/main", self.endpoint),
        );
        let response =
            request.timeout(self.timeouts.listing).call().map_err(|error| self.explain(name, error))?;
        let mut body = Vec::new();
        let read = response.into_reader().take(MAX_LISTING_BYTES).read_to_end(&mut body);
        let listing = read.ok().and_then(|_| serde_json::from_slice::<RepoInfo>(&body).ok());
        listing
            .filter(|listing| is_hash(&listing.sha))
            .ok_or_else(|| self.odd_answer(name, "a list of files"))
    }

    pub fn describe(&self, name: &str, commit: &str, file: &str) -> Result<Remote> {
        let url = format!("{}/{name}/resolve/{commit}/{}", self.endpoint, escape(file));
        let head = |request: Request| request.call().map_err(|error| self.explain(name, error));
        let mut response = head(self.request(&self.direct, "HEAD", &url))?;
        // A large file's redirect to storage describes it. Any other, such as a renamed model's, does not.
        for _ in 0..MAX_REDIRECTS {
            let moved = response.header("Location").filter(|_| !response.has("X-Linked-Size"));
            let Some(location) = moved.filter(|location| location.starts_with('/')) else { break };
            let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
            response = head(self.request(&self.direct, "HEAD", &(origin.join("/") + location)))?;
        }
        let etag = |response: &Response| {
            let etag = response.header("X-Linked-Etag").or(response.header("ETag"))?;
            Some(etag.trim_start_matches("W/").trim_matches('"').to_owned()).filter(|etag| is_hash(etag))
        };
        let mut known_etag = etag(&response);
        // The hub's own ETag for a large file is its SHA-256. That of the storage behind it is some other hash.
        let sha256 = known_etag.clone().filter(|etag| etag.len() == 64);
        if response.has("Location") && !response.has("X-Linked-Size") {
            response = head(self.request(&self.following, "HEAD", &url))?;
            known_etag = known_etag.or(etag(&response));
        }
        let len = response.header("X-Linked-Size").or(response.header("Content-Length"));
        match (known_etag, len.and_then(|len| len.parse().ok())) {
            (Some(etag), Some(len)) => Ok(Remote { url, etag, sha256, len }),
            _ => Err(self.odd_answer(name, &format!("the ETag and size of {file}"))),
        }
    }

    /// The file's bytes, and the offset of the first: 0 where the server cannot start at `from`.
    pub fn read(&self, name: &str, remote: &Remote, from: u64) -> Result<(impl Read + use<>, u64)> {
        let mut request = self.request(&self.following, "GET", &remote.url);
        if from > 0 {
            request = request.set("Range", &format!("bytes={from}-"));
        }
        let response = request.call().map_err(|error| self.explain(name, error))?;
        let start = match response.header("Content-Range") {
            Some(range) if range.starts_with(&format!("bytes {from}-")) => from,
            None if response.status() == 200 => 0,
            _ => return Err(self.odd_answer(name, "the bytes that were asked for")),
        };
        Ok((response.into_reader(), start))
    }

    fn request(&self, agent: &Agent, method: &str, url: &str) -> Request {
        // Sizes and ranges must be those of the file itself.
        let request = agent.request(method, url).set("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }

    fn odd_answer(&self, name: &str, expected: &str) -> Error {
        let problem = format!(
            "cannot be fetched: {} did not answer with {expected}\n  check HF_ENDPOINT, and any proxy or sign-in page",
            self.endpoint
        );
        Error::model(name, problem)
    }

    fn explain(&self, name: &str, error: ureq::Error) -> Error {
        let endpoint = &self.endpoint;
        let (status, response) = match error {
            ureq::Error::Status(status, response) => (status, response),
            ureq::Error::Transport(cause) => {
                let problem = format!(
                    "cannot be fetched: no connection to {endpoint} ({cause})\n  \
                     check the network and HF_ENDPOINT, or give a local folder or .gguf file"
                );
                return Error::model(name, problem);
            }
        };
        let message = response.header("X-Error-Message").unwrap_or(response.status_text());
        let problem = match (status, response.header("X-Error-Code")) {
            (_, Some("GatedRepo")) => {
                let then = match self.token {
                    Some(_) => "with the account that HF_TOKEN or the saved token belongs to",
                    None => "and set HF_TOKEN to a token of that account",
                };
                format!("is gated\n  ask for access at {endpoint}/{name}, {then}")
            }
            (_, Some("EntryNotFound")) => format!("is incomplete: {} is missing", response.get_url()),
            (401, None) if self.token.is_some() => {
                format!(
                    "cannot be fetched: {endpoint} refused the token ({message})\n  renew or unset HF_TOKEN"
                )
            }
            // To a stranger the hub says 401 for both, so as not to reveal private names.
            (401 | 404, _) => format!(
                "was not found, as a local path or at {endpoint}\n  \
                 check the spelling; a private model needs HF_TOKEN"
            ),
            (403, _) => format!(
                "cannot be fetched: {endpoint} refused access (403 {message})\n  \
                 check the spelling, and that HF_TOKEN and your network allow this model"
            ),
            _ => format!("cannot be fetched: {endpoint} answered {status} {message}\n  try again later"),
        };
        Error::model(name, problem)
    }
}

/// Commits and ETags become file names.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn escape(file: &str) -> String {
    let escape_byte = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b'/' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    file.bytes().map(escape_byte).collect()
}

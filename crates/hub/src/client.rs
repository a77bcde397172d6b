//! The requests that `huggingface_hub` makes, and what the hub's refusals mean.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, Proxy, RequestBuilder, ResponseExt};

use crate::digest::Digest;
use crate::{Error, Name, Result, Retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: u32 = 5;
const MAX_LISTING_BYTES: u64 = 64 << 20;
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

type Request = RequestBuilder<WithoutBody>;
type Response = ureq::http::Response<Body>;

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// For the whole list of files.
    pub listing: Duration,
    /// For any one byte of a download.
    pub read: Duration,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    listing_timeout: Duration,
    pub sleep: Box<dyn Fn(Duration)>,
}

#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<Listed>,
}

#[derive(Deserialize)]
pub struct Listed {
    #[serde(rename = "rfilename")]
    pub path: String,
}

/// A file of one commit, as the hub describes it.
pub struct Remote<'a> {
    pub model: &'a Name,
    pub file: &'a str,
    url: String,
    pub etag: String,
    pub digest: Option<Digest>,
    pub len: u64,
}

impl Client {
    pub fn new(
        endpoint: &str,
        token: Option<String>,
        proxy: Option<Proxy>,
        timeouts: Timeouts,
    ) -> Result<Self> {
        // Otherwise the error about a bad header could print the token.
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            let problem = "or the saved token has characters that no token has";
            return Err(Error::Variable { name: "HF_TOKEN", problem });
        }
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but AWS-LC is a far larger C build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .user_agent(concat!("portfire/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges must be those of the file itself.
            .accept_encoding("identity")
            .tls_config(tls.build())
            .proxy(proxy)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(timeouts.read))
            .max_redirects(MAX_REDIRECTS)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false);
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            listing_timeout: timeouts.listing,
            sleep: Box::new(std::thread::sleep),
        })
    }

    /// The commit that the name's revision stands for, and its files.
    pub fn listing(&self, name: &Name) -> Result<Listing> {
        let revision = utf8_percent_encode(&name.revision, ESCAPED_IN_SEGMENT);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, name.repository);
        let request = self.agent.get(url).config().timeout_global(Some(self.listing_timeout)).build();
        // A hub that has not been reached yet is more often misnamed, or the machine offline, than busy.
        let lost = |cause| match &cause {
            ureq::Error::Io(io) if was_cut_off(io) => self.no_connection(name, cause),
            _ => self.no_connection(name, cause).retry(Retry::Never),
        };
        let mut response = self.accepted(name, self.authorized(request).call().map_err(lost)?)?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec().map_err(lost)?;
        let listing = serde_json::from_slice::<Listing>(&body).ok();
        listing
            .filter(|listing| is_hash(&listing.commit))
            .ok_or_else(|| self.odd_answer(name, "a list of files"))
    }

    /// By HEAD, since mirrors leave a file's identity out of the answer to a GET.
    pub fn describe<'a>(&self, model: &'a Name, commit: &str, file: &'a str) -> Result<Remote<'a>> {
        let path = utf8_percent_encode(file, ESCAPED_IN_PATH);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, model.repository);
        let head = |url: &str, redirects| {
            self.call(model, self.agent.head(url).config().max_redirects(redirects).build())
        };
        // A large file's redirect to storage describes it. Any other, such as a renamed model's, does not.
        let leads_on = |response: &Response| {
            header(response, "Location")
                .filter(|_| header(response, "X-Linked-Size").is_none())
                .map(String::from)
        };
        let mut response = head(&url, 0)?;
        for _ in 0..MAX_REDIRECTS {
            let Some(location) = leads_on(&response).filter(|location| location.starts_with('/')) else {
                break;
            };
            let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
            response = head(&(origin.join("/") + &location), 0)?;
        }
        let etag = |response: &Response| {
            let etag = header(response, "X-Linked-Etag").or(header(response, "ETag"))?;
            Some(etag.trim_start_matches("W/").trim_matches('"').to_owned()).filter(|etag| is_hash(etag))
        };
        let mut known_etag = etag(&response);
        let mut digest = known_etag.as_deref().and_then(Digest::of_etag);
        if leads_on(&response).is_some() {
            response = head(&url, MAX_REDIRECTS)?;
            known_etag = known_etag.or(etag(&response));
            // The storage behind the hub has a hash of its own that is as long as a SHA-256.
            let found = known_etag.as_deref().and_then(Digest::of_etag);
            digest = digest.or(found.filter(|found| matches!(found, Digest::GitBlob(_))));
        }
        let len = header(&response, "X-Linked-Size").or(header(&response, "Content-Length"));
        match (known_etag, len.and_then(|len| len.parse().ok())) {
            (Some(etag), Some(len)) => Ok(Remote { model, file, url, etag, digest, len }),
            _ => Err(self.odd_answer(model, &format!("the ETag and size of {file}"))),
        }
    }

    /// The file from the start of `range`. It may go on past the end, where the server ignores ranges.
    pub fn read(&self, remote: &Remote, range: Range<u64>) -> Result<impl Read + use<>> {
        let Range { start, end } = range;
        let mut request = self.agent.get(&remote.url);
        if end < remote.len {
            request = request.header("Range", format!("bytes={start}-{}", end - 1));
        } else if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = self.call(remote.model, request)?;
        let unwanted = match header(&response, "Content-Range") {
            Some(range) if range.starts_with(&format!("bytes {start}-")) => 0,
            None if response.status() == 200 => start,
            _ => return Err(self.odd_answer(remote.model, "the bytes that were asked for")),
        };
        let mut body = response.into_body().into_reader();
        let skipped = io::copy(&mut body.by_ref().take(unwanted), &mut io::sink());
        // A connection that broke meanwhile gives nothing more.
        Ok(body.take(if skipped.is_ok() { u64::MAX } else { 0 }))
    }

    fn authorized(&self, request: Request) -> Request {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn call(&self, name: &Name, request: Request) -> Result<Response> {
        self.accepted(name, self.authorized(request).call().map_err(|cause| self.no_connection(name, cause))?)
    }

    fn accepted(&self, name: &Name, response: Response) -> Result<Response> {
        if response.status().as_u16() < 400 {
            return Ok(response);
        }
        let retry = Retry::of(&response);
        Err(Error::fetch(name, self.explain(name, &response, retry)).retry(retry))
    }

    fn no_connection(&self, name: &Name, cause: ureq::Error) -> Error {
        use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Timeout};
        let may_pass =
            matches!(cause, ConnectProxyFailed(_) | ConnectionFailed | HostNotFound | Io(_) | Timeout(_));
        let problem = format!(
            "cannot be fetched: no connection to {} ({cause})\n  \
             check the network and HF_ENDPOINT, or give a local folder or .gguf file",
            self.endpoint
        );
        Error::fetch(name, problem).retry(if may_pass { Retry::SOON } else { Retry::Never })
    }

    fn odd_answer(&self, name: &Name, expected: &str) -> Error {
        let problem = format!(
            "cannot be fetched: {} did not answer with {expected}\n  check HF_ENDPOINT, and any proxy or sign-in page",
            self.endpoint
        );
        Error::fetch(name, problem)
    }

    fn explain(&self, name: &Name, response: &Response, retry: Retry) -> String {
        let (endpoint, Name { repository, revision, .. }) = (&self.endpoint, name);
        let reason = response.status().canonical_reason();
        let message = header(response, "X-Error-Message").or(reason).unwrap_or_default();
        match (response.status().as_u16(), header(response, "X-Error-Code")) {
            (_, Some("GatedRepo")) => {
                let then = match self.token {
                    Some(_) => "with the account that HF_TOKEN or the saved token belongs to",
                    None => "and set HF_TOKEN to a token of that account",
                };
                format!("is gated\n  ask for access at {endpoint}/{repository}, {then}")
            }
            (_, Some("RevisionNotFound")) => {
                format!("was not found: {repository} has no branch, tag or commit called `{revision}`")
            }
            (_, Some("EntryNotFound")) => format!("is incomplete: {} is missing", response.get_uri()),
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
            (status, _) => {
                let when = match retry {
                    Retry::After(pause) if !pause.is_zero() => format!("in {} s", pause.as_secs()),
                    _ => "later".into(),
                };
                format!("cannot be fetched: {endpoint} answered {status} {message}\n  try again {when}")
            }
        }
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn was_cut_off(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// Commits and ETags become file names.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

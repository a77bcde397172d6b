//! A hub on localhost with one repository, `owner/model`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const NAME: &str = "owner/model";
pub const TOKEN: &str = "hf_right";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct State {
    /// Those of `main`.
    pub files: Files,
    pub branches: BTreeMap<String, Files>,
    /// Files need `TOKEN`.
    pub gated: bool,
    /// Redirects as huggingface.co does: weights to storage under another host name, the rest to a path.
    pub redirects: bool,
    pub ignores_ranges: bool,
    /// A connection breaks after this many bytes of a file.
    pub breaks_after: Option<usize>,
    /// No byte of a file is sent from this offset on.
    pub breaks_at: Option<usize>,
    /// The status and body of every answer. Status 0 hangs up.
    pub outage: Option<(u16, &'static str)>,
    /// Each answers the next request whose first line holds its text, with its status and headers.
    pub hiccups: VecDeque<(&'static str, u16, String)>,
    /// This file is sent with its first byte changed.
    pub garbles: Option<&'static str>,
    /// How many bytes of each file have been sent.
    pub sent: BTreeMap<String, usize>,
    pub requests: Vec<Request>,
    closed: bool,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub from: Option<usize>,
    to: Option<usize>,
    /// Whether it asks, as of a proxy, for a whole URL.
    pub is_proxied: bool,
    pub token: Option<String>,
}

pub struct Mock {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: Option<JoinHandle<()>>,
}

impl Mock {
    pub fn start(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        let server = thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if shared.lock().unwrap().closed {
                    break;
                }
                let request = read_request(&stream);
                let answer = shared.lock().unwrap().answer(request, address.port());
                // The client is free to hang up first.
                let _ = (&stream).write_all(&answer);
            }
        });
        Self { address, state, server: Some(server) }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.state().closed = true;
        if TcpStream::connect(self.address).is_ok() {
            let _ = self.server.take().map(JoinHandle::join);
        }
    }
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Git's name for a small file, and the SHA-256 of weights.
pub fn etag(file: &str, bytes: &[u8]) -> String {
    if file.ends_with(".safetensors") || file.ends_with(".gguf") {
        hex(digest(&SHA256, bytes))
    } else {
        hex(digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat(),
        ))
    }
}

pub fn commit(files: &Files) -> String {
    let etags: Vec<_> = files.iter().map(|(file, bytes)| (file, etag(file, bytes))).collect();
    etag("commit", format!("{etags:?}").as_bytes())
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
        headers.find(|header| header.0.eq_ignore_ascii_case(name)).map(|header| header.1)
    };
    let start: Vec<_> = lines[0].split(' ').collect();
    let range = header("Range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
    let path = start[1].strip_prefix("http://").map(|rest| &rest[rest.find('/').unwrap()..]);
    Request {
        method: start[0].into(),
        path: path.unwrap_or(start[1]).replace("%20", " ").replace("%23", "#"),
        from: range.map(|(from, _)| from.parse().unwrap()),
        to: range.and_then(|(_, to)| to.parse().ok()),
        is_proxied: path.is_some(),
        token: header("Authorization").and_then(|value| value.strip_prefix("Bearer ")).map(String::from),
    }
}

impl State {
    /// By a branch's name or by its commit.
    fn revision(&self, revision: &str) -> Option<Files> {
        let branches = self.branches.iter().map(|(name, files)| (name.replace('/', "%2F"), files));
        let mut all = [("main".into(), &self.files)].into_iter().chain(branches);
        all.find(|(name, files)| name == revision || commit(files) == revision)
            .map(|(_, files)| files.clone())
    }

    fn answer(&mut self, request: Request, port: u16) -> Vec<u8> {
        self.requests.push(request.clone());
        let refuse = |status, code| head(status, &format!("X-Error-Code: {code}\r\n"), 0);
        let line = format!("{} {}", request.method, request.path);
        match (self.hiccups.pop_front_if(|hiccup| line.contains(hiccup.0)), self.outage) {
            (Some((_, 0, _)), _) | (_, Some((0, _))) => return Vec::new(),
            (Some((_, status, headers)), _) => return head(status, &headers, 0),
            (_, Some((status, body))) => return [head(status, "", body.len()), body.into()].concat(),
            (None, None) => {}
        }
        if request.token.as_ref().is_some_and(|token| token.contains("expired")) {
            return head(401, "X-Error-Message: Invalid credentials in Authorization header\r\n", 0);
        }
        if let Some(revision) = request.path.strip_prefix(&format!("/api/models/{NAME}/revision/")) {
            let Some(files) = self.revision(revision) else { return refuse(404, "RevisionNotFound") };
            let siblings: Vec<_> = files.keys().map(|file| json!({ "rfilename": file })).collect();
            let body = json!({ "sha": commit(&files), "siblings": siblings }).to_string();
            return [head(200, "", body.len()), body.into()].concat();
        }
        let in_storage = request.path.strip_prefix("/storage/");
        let Some(place) = in_storage.or(request.path.strip_prefix(&format!("/{NAME}/resolve/"))) else {
            return if request.token.is_some() { refuse(404, "RepoNotFound") } else { head(401, "", 0) };
        };
        let (revision, file) = place.split_once('/').unwrap();
        match (self.revision(revision).unwrap().get(file), request.token.as_deref()) {
            (Some(bytes), _) if in_storage.is_some() => self.file(&request, file, bytes),
            (_, None) if self.gated => refuse(401, "GatedRepo"),
            (_, Some(token)) if self.gated && token != TOKEN => refuse(403, "GatedRepo"),
            (None, _) => refuse(404, "EntryNotFound"),
            (Some(bytes), _) if !self.redirects => self.file(&request, file, bytes),
            (Some(_), _) if file.ends_with(".json") => {
                head(307, &format!("Location: /storage/{place}\r\n"), 0)
            }
            (Some(bytes), _) => {
                let location = format!("Location: http://localhost:{port}/storage/{place}\r\n");
                let about =
                    format!("X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\n", etag(file, bytes), bytes.len());
                head(302, &(location + &about), 0)
            }
        }
    }

    /// As with a mirror, only the answer to a HEAD has the ETag.
    fn file(&mut self, request: &Request, file: &str, bytes: &[u8]) -> Vec<u8> {
        let len = bytes.len();
        if request.method == "HEAD" {
            return head(200, &format!("ETag: W/\"{}\"\r\n", etag(file, bytes)), len);
        }
        let (head, from, end) = match request.from.filter(|_| !self.ignores_ranges) {
            Some(from) => {
                let to = request.to.unwrap_or(len - 1);
                (
                    head(206, &format!("Content-Range: bytes {from}-{to}/{len}\r\n"), to + 1 - from),
                    from,
                    to + 1,
                )
            }
            None => (head(200, "", len), 0, len),
        };
        let end = end.min(self.breaks_at.unwrap_or(len)).min(from + self.breaks_after.unwrap_or(len));
        let mut body = bytes[from..end.max(from)].to_vec();
        if self.garbles == Some(file) {
            body[0] ^= 1;
        }
        *self.sent.entry(file.into()).or_default() += body.len();
        [head, body].concat()
    }
}

fn head(status: u16, headers: &str, len: usize) -> Vec<u8> {
    format!("HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n").into()
}

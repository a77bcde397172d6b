//! A hub on localhost with one repository, `owner/model`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use ring::digest::{SHA256, digest};
use serde_json::json;

use super::download::hex;

pub const NAME: &str = "owner/model";
pub const TOKEN: &str = "hf_right";

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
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
    pub requests: Vec<Request>,
    closed: bool,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub from: Option<usize>,
    pub token: Option<String>,
}

pub struct Mock {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: Option<JoinHandle<()>>,
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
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

pub fn hash(bytes: impl AsRef<[u8]>) -> String {
    hex(digest(&SHA256, bytes.as_ref()))
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let after = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let start: Vec<_> = lines[0].split(' ').collect();
    Request {
        method: start[0].into(),
        path: start[1].replace("%20", " ").replace("%23", "#"),
        from: after("Range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        token: after("Authorization: Bearer ").map(String::from),
    }
}

impl State {
    pub fn commit(&self) -> String {
        hash(format!("{:?}", self.files))
    }

    fn answer(&mut self, request: Request, port: u16) -> Vec<u8> {
        self.requests.push(request.clone());
        let refuse = |status, code| head(status, &format!("X-Error-Code: {code}\r\n"), 0);
        match self.outage {
            Some((0, _)) => return Vec::new(),
            Some((status, body)) => return [head(status, "", body.len()), body.into()].concat(),
            None => {}
        }
        if request.token.as_ref().is_some_and(|token| token.contains("expired")) {
            return head(401, "X-Error-Message: Invalid credentials in Authorization header\r\n", 0);
        }
        if request.path == format!("/api/models/{NAME}/revision/main") {
            let siblings: Vec<_> = self.files.keys().map(|file| json!({ "rfilename": file })).collect();
            let body = json!({ "sha": self.commit(), "siblings": siblings }).to_string();
            return [head(200, "", body.len()), body.into()].concat();
        }
        if let Some(file) = request.path.strip_prefix("/storage/") {
            return self.file(&request, file);
        }
        let Some(file) = request.path.strip_prefix(&format!("/{NAME}/resolve/{}/", self.commit())) else {
            return if request.token.is_some() { refuse(404, "RepoNotFound") } else { head(401, "", 0) };
        };
        match (self.files.get(file), request.token.as_deref()) {
            (_, None) if self.gated => refuse(401, "GatedRepo"),
            (_, Some(token)) if self.gated && token != TOKEN => refuse(403, "GatedRepo"),
            (None, _) => refuse(404, "EntryNotFound"),
            (Some(_), _) if !self.redirects => self.file(&request, file),
            (Some(_), _) if file.ends_with(".json") => {
                head(307, &format!("Location: /storage/{file}\r\n"), 0)
            }
            (Some(bytes), _) => {
                let location = format!("Location: http://localhost:{port}/storage/{file}\r\n");
                let about =
                    format!("X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\n", hash(bytes), bytes.len());
                head(302, &(location + &about), 0)
            }
        }
    }

    /// As with a mirror, only the answer to a HEAD has the ETag.
    fn file(&self, request: &Request, file: &str) -> Vec<u8> {
        let bytes = &self.files[file];
        let len = bytes.len();
        if request.method == "HEAD" {
            return head(200, &format!("ETag: W/\"{}\"\r\n", hash(bytes)), len);
        }
        let (head, from) = match request.from.filter(|_| !self.ignores_ranges) {
            Some(from) => {
                (head(206, &format!("Content-Range: bytes {from}-{}/{len}\r\n", len - 1), len - from), from)
            }
            None => (head(200, "", len), 0),
        };
        let end = len.min(self.breaks_at.unwrap_or(len)).min(from + self.breaks_after.unwrap_or(len));
        [&head, &bytes[from..end]].concat()
    }
}

fn head(status: u16, headers: &str, len: usize) -> Vec<u8> {
    format!("HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n").into()
}

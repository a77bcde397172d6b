//! Accepting connections, and ending gracefully.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_io_timeout::TimeoutWriter;

use crate::limits::{MAX_BYTES_OF_ALL_BODIES, PATIENCE};
use crate::metrics::Metrics;
use crate::models::Models;
use crate::state::Server;
use crate::{Job, Model, Settings};

/// A server on threads of its own.
pub struct Running {
    has_failed: watch::Sender<bool>,
    thread: JoinHandle<()>,
}

impl Running {
    /// Fails `/health`, takes no more connections, and waits for the open ones to end.
    pub fn stop(self) {
        self.has_failed.send_replace(true);
        let _ = self.thread.join();
    }
}

/// The jobs end once a signal has stopped the server and its last response is sent.
pub fn start(
    listener: std::net::TcpListener,
    models: Vec<Model>,
    settings: Settings,
) -> io::Result<(Running, mpsc::Receiver<Job>)> {
    let runtime = tokio::runtime::Runtime::new()?;
    listener.set_nonblocking(true)?;
    let (listener, signals) = {
        let _inside = runtime.enter();
        (TcpListener::from_std(listener)?, Signals::new()?)
    };
    let ((jobs, received), (has_failed, failure)) = (mpsc::channel(), watch::channel(false));
    let routes = crate::routes(&Arc::new(Server {
        places: Arc::new(Semaphore::new(settings.queue)),
        body_room: Arc::new(Semaphore::new(MAX_BYTES_OF_ALL_BODIES)),
        settings,
        models: Models::new(models),
        metrics: Metrics::new().map_err(io::Error::other)?,
        jobs,
        has_failed: failure.clone(),
    }));
    let thread = std::thread::spawn(move || runtime.block_on(serve(listener, routes, signals, failure)));
    Ok((Running { has_failed, thread }, received))
}

/// `axum::serve` would wait for ever on a client that stalls.
async fn serve(
    listener: TcpListener,
    routes: Router,
    mut signals: Signals,
    mut failure: watch::Receiver<bool>,
) {
    let (mut http, connections) = (http1::Builder::new(), GracefulShutdown::new());
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.next() => break,
            _ = failure.changed() => break,
        };
        match accepted.and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket)) {
            Ok(socket) => {
                let mut socket = TimeoutWriter::new(socket);
                socket.set_timeout(Some(PATIENCE));
                let service = TowerToHyperService::new(routes.clone());
                tokio::spawn(
                    connections.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service)),
                );
            }
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    log::info!("finishing the requests that are running; another signal ends them");
    tokio::select! {
        () = connections.shutdown() => {}
        () = signals.next() => {}
    }
}

/// Ctrl-C, or a supervisor's request to end.
#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);
#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

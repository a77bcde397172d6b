//! A server that is stopping waits for no client that is slow to ask.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use portfire_server::ServerConfig;

const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: a\r\n\r\n";

#[test]
fn requests_that_trickle_in_are_turned_away() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let settings = ServerConfig { keys: Vec::new(), origins: Vec::new(), queue: 1 };
    let (server, _jobs) = portfire_server::start(listener, Vec::new(), settings).unwrap();
    let send = |text: &str| {
        let mut connection = TcpStream::connect(address).unwrap();
        connection.write_all(text.as_bytes()).unwrap();
        connection
    };
    let head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n";
    let (mut body, endless) =
        (send(&format!("{head}Expect: 100-continue\r\n\r\n")), format!("{head}Endless: "));
    let mut tricklers = [send(&endless), send(&format!("{HEALTH}{endless}")), body.try_clone().unwrap()];
    // The server is now reading the body, and has answered the request before the endless one.
    body.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    tricklers[1].read_exact(&mut [0]).unwrap();

    let stopping = thread::spawn(|| server.stop());
    // Too few bytes to outlast the 30 seconds after which a running server drops them anyway.
    for _ in (0..250).take_while(|_| !stopping.is_finished()) {
        tricklers.iter_mut().for_each(|connection| drop(connection.write_all(b" ")));
        thread::sleep(Duration::from_millis(100));
    }
    assert!(stopping.is_finished());
    let mut status = [0; 12];
    body.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 503");
}

//! A registry on loopback that serves one blob by ranges, and misbehaves when told to.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    ops::Range,
    sync::Arc,
    thread,
};

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Debug)]
pub(super) enum Reply {
    Right,
    /// Half of the bytes that it announces.
    Short,
    Empty,
    /// With one bit changed in every 4 KiB.
    Wrong,
    Status(u16),
}

pub(super) struct State {
    /// The next replies, after which all are `usual`.
    pub(super) script: VecDeque<Reply>,
    pub(super) usual: Reply,
    /// Requests wait for as long as this is set.
    pub(super) stalled: bool,
    pub(super) requests: Vec<Range<usize>>,
    stopped: bool,
}

pub(super) struct Registry {
    pub(super) address: SocketAddr,
    state: Arc<(Mutex<State>, Condvar)>,
}

impl Registry {
    pub(super) fn start(blob: Arc<Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State {
            script: [].into(),
            usual: Reply::Right,
            stalled: false,
            requests: vec![],
            stopped: false,
        };
        let state = Arc::new((Mutex::new(state), Condvar::new()));
        let registry = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !state.0.lock().stopped) {
                let (blob, state) = (blob.clone(), state.clone());
                thread::spawn(move || answer(stream?, &blob, &state));
            }
        });
        registry
    }

    pub(super) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.0.lock());
        self.state.1.notify_all();
        result
    }

    pub(super) fn requests(&self) -> usize {
        self.with(|state| state.requests.len())
    }

    pub(super) fn bytes_asked(&self) -> usize {
        self.with(|state| state.requests.iter().map(Range::len).sum())
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.with(|state| (state.stopped, state.stalled) = (true, false));
        let _ = TcpStream::connect(self.address);
    }
}

fn answer(mut stream: TcpStream, blob: &[u8], (state, changed): &(Mutex<State>, Condvar)) -> io::Result<()> {
    // What starts like TLS is turned away, so that the client falls back to plain HTTP.
    let mut reader = BufReader::new(&stream);
    if !reader.fill_buf()?.starts_with(b"GET") {
        return stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let head: Vec<String> = reader.lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let range = head.iter().find_map(|line| {
        let (first, last) = line.strip_prefix("range: bytes=")?.split_once('-')?;
        Some(first.parse::<usize>().ok()?..last.parse::<usize>().ok()? + 1)
    });
    let Some(range) = range else {
        return stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
    };
    let mut state = state.lock();
    state.requests.push(range.clone());
    changed.wait_while(&mut state, |state| state.stalled);
    let reply = state.script.pop_front().unwrap_or(state.usual);
    drop(state);

    let (mut status, mut body, mut len) = (206, blob[range.clone()].to_vec(), range.len());
    match reply {
        Reply::Right => {}
        Reply::Short => body.truncate(len / 2),
        Reply::Empty => (body, len) = (vec![], 0),
        Reply::Wrong => body.iter_mut().step_by(4096).for_each(|byte| *byte ^= 1),
        Reply::Status(code) => (status, body, len) = (code, vec![], 0),
    }
    let sent = format!("bytes {}-{}/{}", range.start, range.end - 1, blob.len());
    let head = format!("HTTP/1.1 {status} X\r\ncontent-length: {len}\r\ncontent-range: {sent}\r\n");
    stream.write_all(&[head.as_bytes(), b"connection: close\r\n\r\n", &body].concat())
}

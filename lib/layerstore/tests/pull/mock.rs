//! A registry that serves a layout, and lets a test change each reply.

use std::{
    collections::HashMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
};

use parking_lot::Mutex;
use serde_json::Value;

use crate::layout::{Layout, digest};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: String,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(&'static str, String)>,
    pub(crate) body: Vec<u8>,
    /// How much of the body is sent before the connection ends.
    pub(crate) cut: Option<usize>,
    /// Whether a connection that is cut stays open, until the client leaves.
    pub(crate) stall: bool,
}

impl Reply {
    pub(crate) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

type Hook = Box<dyn FnMut(&Request, Reply) -> Reply + Send>;

struct State {
    layout: PathBuf,
    hook: Hook,
    log: Vec<(Request, usize)>,
    connections: usize,
    handshakes: usize,
}

pub(crate) struct Mock {
    pub(crate) host: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub(crate) fn new(layout: &Layout) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let (layout, hook) = (layout.0.path().into(), Box::new(|_: &Request, reply| reply));
        let state =
            Arc::new(Mutex::new(State { layout, hook, log: Vec::new(), connections: 0, handshakes: 0 }));
        let weak = Arc::downgrade(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let weak = weak.clone();
                thread::spawn(move || serve(stream, &weak));
            }
        });
        Self { host, state }
    }

    /// `hook` is given each request and its right answer.
    pub(crate) fn hook(&self, hook: impl FnMut(&Request, Reply) -> Reply + Send + 'static) {
        self.state.lock().hook = Box::new(hook);
    }

    pub(crate) fn name(&self, tag: &str) -> String {
        format!("{}/team/image:{tag}", self.host)
    }

    /// The requests so far whose path holds `part`.
    pub(crate) fn requests(&self, part: &str) -> Vec<Request> {
        self.state.lock().log.iter().map(|it| it.0.clone()).filter(|it| it.path.contains(part)).collect()
    }

    /// The methods of the requests so far, which are then forgotten.
    pub(crate) fn take_methods(&self) -> Vec<String> {
        self.state.lock().log.drain(..).map(|it| it.0.method).collect()
    }

    pub(crate) fn bytes_served(&self, part: &str) -> usize {
        self.state.lock().log.iter().filter(|it| it.0.path.contains(part)).map(|it| it.1).sum()
    }

    pub(crate) fn connections(&self) -> usize {
        self.state.lock().connections
    }

    /// How often TLS was tried.
    pub(crate) fn handshakes(&self) -> usize {
        self.state.lock().handshakes
    }
}

fn serve(mut stream: TcpStream, state: &Weak<Mutex<State>>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut input = BufReader::new(stream.try_clone()?);
    if input.fill_buf()?.first() == Some(&0x16) {
        state.upgrade().inspect(|it| it.lock().handshakes += 1);
        return stream.write_all(b"HTTP/1.1 400 This is not TLS\r\n\r\n");
    }
    state.upgrade().inspect(|it| it.lock().connections += 1);
    loop {
        let head: Vec<_> =
            (&mut input).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let (Some((first, headers)), Some(state)) = (head.split_first(), state.upgrade()) else {
            return Ok(());
        };
        let headers = headers.iter().filter_map(|it| it.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let [method, path] = [0, 1].map(|word| first.split(' ').nth(word).unwrap().into());
        let mut request = Request { method, path, headers, body: String::new() };
        let len = request.header("content-length").parse().unwrap_or(0);
        (&mut input).take(len).read_to_string(&mut request.body)?;
        let (reply, sent) = {
            let mut state = state.lock();
            let right = answer(&state.layout, &request).unwrap_or_else(|| Reply::new(404, ""));
            let reply = (state.hook)(&request, right);
            let sent = if request.method == "HEAD" { 0 } else { reply.cut.unwrap_or(reply.body.len()) };
            state.log.push((request, sent));
            (reply, sent)
        };
        let headers: String =
            reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {} X\r\nContent-Length: {}\r\n{headers}\r\n", reply.status, reply.body.len());
        stream.write_all(&[head.as_bytes(), &reply.body[..sent]].concat())?;
        if reply.cut.is_some() {
            return if reply.stall { input.fill_buf().map(drop) } else { Ok(()) };
        }
    }
}

fn answer(layout: &Path, request: &Request) -> Option<Reply> {
    let (kind, mut name) = request.path.strip_prefix("/v2/team/image/")?.split_once('/')?;
    let index: Value = serde_json::from_slice(&fs::read(layout.join("index.json")).ok()?).ok()?;
    let is_tagged = |it: &&Value| it["annotations"]["org.opencontainers.image.ref.name"] == name;
    if let Some(tagged) = index["manifests"].as_array()?.iter().find(is_tagged) {
        name = tagged["digest"].as_str()?;
    }
    let body = fs::read(layout.join("blobs").join(name.replace(':', "/"))).ok()?;
    match (kind, request.header("range").strip_prefix("bytes=").and_then(|it| it.split_once('-'))) {
        ("manifests", _) => Some(Reply::new(200, &*body).with("Docker-Content-Digest", digest(&body))),
        ("blobs", None) => Some(Reply::new(200, body)),
        ("blobs", Some((first, last))) => {
            let reply = Reply::new(206, body.get(first.parse().ok()?..=last.parse().ok()?)?);
            Some(reply.with("Content-Range", format!("bytes {first}-{last}/{}", body.len())))
        }
        _ => None,
    }
}

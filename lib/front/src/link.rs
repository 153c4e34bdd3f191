//! What a front sends to the node, over one connection of HTTP/2: clients' calls, and its own questions.
//!
//! Whatever is not answered whole is sent again, to the next node. A call has the same ID each time, which names
//! the operation that it begins, so that the reducer begins it once.

use std::{convert::Infallible, net::SocketAddr};

use aenv_statemachine::SandboxId;
use axum::body::Body;
use http::{HeaderValue, Request, Response, Uri, Version, request::Parts, uri::PathAndQuery};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::Access;

/// The authorities of the two kinds of request. No client can choose one.
const CALLS: &str = "api";
const QUESTIONS: &str = "front";
const ID: &str = "x-aenv-call";
const PEER: &str = "x-aenv-peer";
pub(crate) const REPEAT: &str = "x-aenv-repeat";
pub(crate) const WAITED_MILLIS: &str = "x-aenv-waited";
/// Marks an answer that only says that the node is stopping.
pub(crate) const AGAIN: &str = "x-aenv-again";
/// Its value if the node has done nothing.
pub(crate) const UNTOUCHED: &str = "untouched";

/// Above what a client may send.
pub(crate) const LARGEST_HEAD: u32 = 1 << 20;
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;
/// The most that there is, so that thousands of streams may be left unread before they hold up another.
pub(crate) const CONNECTION_WINDOW: u32 = u32::MAX >> 1;

/// What a front knows of a client's call.
#[derive(Clone)]
pub struct Call {
    /// Random, and the same each time that the call is sent.
    pub id: u128,
    pub peer: String,
    /// Whether an earlier node may have carried it out.
    pub is_repeat: bool,
    /// Since the front got it.
    pub waited_millis: u64,
}

/// What a front asks about a request for which it has no route.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Answered with a [`Standing`].
    Standing { sandbox: SandboxId },
    /// Answered with a `Result<Route, Refusal>`, once it is known whether the sandbox takes traffic. `waking` is
    /// the client in whose name it may be resumed. A resume that `is_hurried` does not wait for room.
    Route {
        sandbox: SandboxId,
        waking: Option<SocketAddr>,
        #[serde(default)]
        is_hurried: bool,
    },
    /// Answered with an `Option<String>`: why the sandbox has ended, if it has.
    Ending { sandbox: SandboxId },
    /// Answered with a `Result<SandboxId, Refusal>`: the sandbox whose token signed this URL.
    Signer { method: String, target: String },
}

/// The path to which questions are posted.
pub const QUESTIONS_PATH: &str = "/v1";

#[derive(Serialize, Deserialize)]
pub struct Standing {
    /// Absent unless the node has such a sandbox.
    pub access: Option<Access>,
    /// Whether it is on its way to another node.
    pub is_moving: bool,
}

pub(crate) fn address_call(head: &mut Parts, peer: SocketAddr) {
    let text = |text: String| HeaderValue::try_from(text).expect("it is printable");
    head.headers.insert(ID, text(Uuid::new_v4().simple().to_string()));
    head.headers.insert(PEER, text(peer.to_string()));
    head.headers.remove(REPEAT);
    head.extensions.clear();
    head.version = Version::HTTP_2;
    let path = head.uri.path_and_query().filter(|it| it.as_str().starts_with('/'));
    head.uri = at(CALLS, path.cloned().unwrap_or(PathAndQuery::from_static("/")));
}

pub(crate) fn question(question: &Question) -> Request<Body> {
    let request = Request::post(at(QUESTIONS, PathAndQuery::from_static(QUESTIONS_PATH)));
    let body = serde_json::to_vec(question).expect("a question is JSON");
    request.header("content-type", "application/json").body(body.into()).expect("its head is a constant")
}

fn at(authority: &'static str, path: PathAndQuery) -> Uri {
    Uri::builder()
        .scheme("http")
        .authority(authority)
        .path_and_query(path)
        .build()
        .expect("it has every part")
}

/// Has the front send a request again, to the next node.
pub fn again(may_have_acted: bool) -> Response<Body> {
    let value = if may_have_acted { "1" } else { UNTOUCHED };
    Response::builder().status(503).header(AGAIN, value).body(Body::empty()).expect("its head is a constant")
}

/// The node's side of one front's connection, to its end. `answer` gets each request, with its [`Call`] unless it is
/// a question. Once `closing` is cancelled, the front is told to send no more.
pub async fn serve<Answer>(
    stream: UnixStream,
    closing: &CancellationToken,
    answer: impl Fn(Request<Incoming>, Option<Call>) -> Answer,
) where
    Answer: Future<Output = Result<Response<Body>, Infallible>> + Send + 'static,
{
    let service = service_fn(|mut request: Request<Incoming>| {
        let header = |name| request.headers().get(name).and_then(|it| it.to_str().ok());
        let call = header(ID).filter(|_| request.uri().host() == Some(CALLS)).and_then(|id| {
            let (id, peer) = (Uuid::try_parse(id).ok()?.as_u128(), header(PEER)?.into());
            let waited_millis = header(WAITED_MILLIS)?.parse().ok()?;
            Some(Call { id, peer, is_repeat: header(REPEAT).is_some(), waited_millis })
        });
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        answer(request, call)
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    // All clients share the connection, so no number of them, or of their hang-ups, is an attack on it.
    builder.max_concurrent_streams(None).max_pending_accept_reset_streams(usize::MAX);
    builder.max_local_error_reset_streams(None).max_header_list_size(LARGEST_HEAD);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

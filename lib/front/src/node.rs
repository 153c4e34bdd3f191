//! The way to whichever node runs. A request waits while none does, and is sent again if one dies with it.

use std::{error::Error, io, path::Path, sync::Arc, time::Duration};

use aenv_fs::socket_in;
use aenv_proxy::{Refusal, Replay};
use axum::body::Body;
use h2::Reason;
use http::{HeaderValue, Request, Response, request::Parts};
use http_body_util::BodyExt;
use hyper::{
    body::Body as _,
    client::conn::http2::{Builder, SendRequest},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::de::DeserializeOwned;
use tokio::{
    net::UnixStream,
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Dir,
    dir::NODE,
    link::{
        self, AGAIN, CONNECTION_WINDOW, LARGEST_HEAD, Question, REPEAT, STREAM_WINDOW, UNTOUCHED,
        WAITED_MILLIS,
    },
};

/// The node is looked for after a hundredth of the time that it has been away, within these bounds.
const SOONEST: Duration = Duration::from_millis(1);
const LATEST: Duration = Duration::from_millis(100);
/// In case it is the request that kills the nodes.
const MOST_ATTEMPTS: usize = 100;

pub(crate) struct Node {
    state: watch::Sender<State>,
    pub(crate) patience: Duration,
    /// Where large bodies are kept until they are answered.
    spool: Arc<Path>,
    stopping: CancellationToken,
}

enum State {
    /// Each connection has a higher number than the last.
    Up(u64, SendRequest<Body>),
    AwaySince(Instant),
}

pub(crate) enum Unanswered {
    Away {
        may_have_acted: bool,
    },
    /// There was no room to keep its body.
    TooLarge,
    /// By its client's doing.
    Broken(hyper::Error),
}

impl Node {
    pub(crate) fn connect(dir: Dir, patience: Duration, stopping: CancellationToken) -> Arc<Self> {
        let node = Arc::new(Self {
            state: watch::Sender::new(State::AwaySince(Instant::now())),
            patience,
            spool: dir.0.as_path().into(),
            stopping,
        });
        tokio::spawn(node.clone().stay_connected(dir));
        node
    }

    pub(crate) fn away_for(&self) -> Duration {
        if let State::AwaySince(since) = *self.state.borrow() { since.elapsed() } else { Duration::ZERO }
    }

    pub(crate) fn is_away(&self) -> bool {
        matches!(*self.state.borrow(), State::AwaySince(_))
    }

    pub(crate) async fn until_away(&self) {
        let _ = self.state.subscribe().wait_for(|it| matches!(it, State::AwaySince(_))).await;
    }

    /// Whether a request that came now would wait.
    pub(crate) fn is_awaited(&self) -> bool {
        self.away_for() < self.patience && !self.stopping.is_cancelled()
    }

    async fn stay_connected(self: Arc<Self>, dir: Dir) {
        for number in 1.. {
            let _ = self.use_connection(&dir, number).await;
            sleep((self.away_for() / 100).clamp(SOONEST, LATEST)).await;
        }
    }

    async fn use_connection(&self, dir: &Dir, number: u64) -> io::Result<()> {
        let stream = socket_in(&dir.0, NODE, std::os::unix::net::UnixStream::connect)?;
        stream.set_nonblocking(true)?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder.max_header_list_size(LARGEST_HEAD).max_local_error_reset_streams(None);
        let handshake = builder.handshake(TokioIo::new(UnixStream::from_std(stream)?));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        self.state.send_replace(State::Up(number, sender));
        // It ends when the node takes no more requests. Those under way then go on by themselves.
        let _ = connection.await;
        self.state.send_replace(State::AwaySince(Instant::now()));
        Ok(())
    }

    /// The first connection after the one numbered `failed`.
    async fn next(&self, failed: u64, patience: Duration) -> Option<(u64, SendRequest<Body>)> {
        let (mut state, began) = (self.state.subscribe(), Instant::now());
        loop {
            let since = match &*state.borrow_and_update() {
                State::Up(number, sender) if *number > failed => return Some((*number, sender.clone())),
                State::Up(..) => began,
                State::AwaySince(since) => began.min(*since),
            };
            self.stopping
                .run_until_cancelled(timeout_at(since + patience, state.changed()))
                .await?
                .ok()?
                .ok()?;
        }
    }

    /// Returns the whole answer, or the head of one that is a stream.
    pub(crate) async fn send(
        &self,
        mut head: Parts,
        body: Body,
        patience: Duration,
    ) -> Result<Response<Body>, Unanswered> {
        let (body, mut failed, began) = (Replay::spooled(body, self.spool.clone()), 0, Instant::now());
        for _ in 0..MOST_ATTEMPTS {
            let reader = body.start().ok_or(Unanswered::TooLarge)?;
            let Some((number, mut sender)) = self.next(failed, patience).await else { break };
            head.headers
                .insert(WAITED_MILLIS, u64::try_from(began.elapsed().as_millis()).unwrap_or(u64::MAX).into());
            match exchange(&mut sender, Request::from_parts(head.clone(), Body::new(reader))).await {
                Ok(response) if !response.headers().contains_key(AGAIN) => return Ok(response),
                Ok(response) if response.headers()[AGAIN] == UNTOUCHED => {}
                Err(error) if is_of_the_request(&error) => return Err(Unanswered::Broken(error)),
                // It never left this process.
                Err(error) if error.is_canceled() => {}
                _ => drop(head.headers.insert(REPEAT, HeaderValue::from_static("1"))),
            }
            failed = number;
        }
        Err(Unanswered::Away { may_have_acted: head.headers.contains_key(REPEAT) })
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T, Refusal> {
        let (head, body) = link::question(&question).into_parts();
        let answer = self.send(head, body, self.patience).await.map_err(|_| Refusal::Unavailable)?;
        let answer = answer.collect().await.map_err(|_| Refusal::Unavailable)?.to_bytes();
        serde_json::from_slice(&answer).map_err(|_| Refusal::Unavailable)
    }
}

async fn exchange(sender: &mut SendRequest<Body>, request: Request<Body>) -> hyper::Result<Response<Body>> {
    let (head, body) = sender.send_request(request).await?.into_parts();
    // The node has such a body in memory too. Once all of it is here, the node's death cannot cut it.
    let is_whole = body.size_hint().exact().is_some();
    Ok(Response::from_parts(
        head,
        if is_whole { body.collect().await?.to_bytes().into() } else { Body::new(body) },
    ))
}

/// Whether it was this one stream that failed, as it would with any node.
fn is_of_the_request(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    // A node that exits may cancel its streams on the way.
    let is_leaving = |it: &h2::Error| {
        it.is_remote() && matches!(it.reason(), Some(Reason::REFUSED_STREAM | Reason::CANCEL))
    };
    let is_reset = cause.is_some_and(|it| it.is_reset() && !is_leaving(it));
    is_reset
        || (error.is_user() && cause.is_none() && error.source().is_some_and(|it| it.is::<axum::Error>()))
}

//! Sending a request again that met a kept connection just as the guest closed it.
//!
//! Nothing tells whether the guest had read it, so only an idempotent request is repeated, and once.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Extensions, Request, Response};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper_util::{
    client::legacy::{Builder, Client, Error},
    rt::TokioExecutor,
};
use parking_lot::Mutex;

use crate::connection::Connector;

/// The most of a body that is kept for a second try.
const KEPT_LEN: usize = 1 << 20;

/// Where a connection is in its requests and answers.
#[derive(Default)]
pub(crate) struct Exchange {
    has_answered: AtomicBool,
    awaits_answer: AtomicBool,
}

impl Exchange {
    pub(crate) fn note_write(&self) {
        self.awaits_answer.store(true, Relaxed);
    }

    pub(crate) fn note_read(&self) {
        self.has_answered.store(true, Relaxed);
        self.awaits_answer.store(false, Relaxed);
    }
}

/// Whether the connection had served an earlier request, and gave no byte for this one.
fn was_stale(error: &Error) -> bool {
    let mut extras = Extensions::new();
    if let Some(connection) = error.connect_info() {
        connection.get_extras(&mut extras);
    }
    let exchange = extras.get::<Arc<Exchange>>();
    exchange.is_some_and(|it| it.has_answered.load(Relaxed) && it.awaits_answer.load(Relaxed))
}

pub(crate) struct RepeatingClient {
    pooled: Client<Connector, Attempt>,
    /// Keeps no connection, since any other that was kept may be closing too.
    fresh: Client<Connector, Attempt>,
}

impl RepeatingClient {
    pub(crate) fn new(connector: Connector, configure: impl FnOnce(&mut Builder)) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        configure(&mut builder);
        Self {
            pooled: builder.build(connector.clone()),
            fresh: builder.pool_max_idle_per_host(0).build(connector),
        }
    }

    pub(crate) async fn request(&self, request: Request<Incoming>) -> Result<Response<Incoming>, Error> {
        let (head, rest) = request.into_parts();
        let spare_head = head.method.is_idempotent().then(|| head.clone());
        let kept = spare_head.is_some().then(VecDeque::new);
        let source = Arc::new(Mutex::new(Some(Source { again: VecDeque::new(), rest, kept, kept_len: 0 })));
        let first = Request::from_parts(head, Attempt(source.clone()));
        let Some(head) = spare_head else {
            drop(source);
            return self.pooled.request(first).await;
        };
        let error = match self.pooled.request(first).await {
            Err(error) if was_stale(&error) => error,
            outcome => return outcome,
        };
        let Some(Source { rest, kept: Some(again), .. }) = source.lock().take() else { return Err(error) };
        let source = Source { again, rest, kept: None, kept_len: 0 };
        self.fresh.request(Request::from_parts(head, Attempt(Arc::new(Mutex::new(Some(source)))))).await
    }
}

struct Source {
    /// What an earlier attempt read, which goes before the rest.
    again: VecDeque<Bytes>,
    rest: Incoming,
    /// All that this attempt has read, unless it cannot be repeated.
    kept: Option<VecDeque<Bytes>>,
    kept_len: usize,
}

/// The body of one attempt. It fails once the next has taken its source.
struct Attempt(Arc<Mutex<Option<Source>>>);

impl Body for Attempt {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(source) = &mut *self.0.lock() else {
            return Poll::Ready(Some(Err("the request was sent again".into())));
        };
        if let Some(data) = source.again.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let Some(frame) = ready!(Pin::new(&mut source.rest).poll_frame(cx)) else { return Poll::Ready(None) };
        match (frame.as_ref().ok().and_then(Frame::data_ref), &mut source.kept) {
            (Some(data), Some(kept)) if source.kept_len + data.len() <= KEPT_LEN => {
                source.kept_len += data.len();
                kept.push_back(data.clone());
            }
            _ => source.kept = None,
        }
        Poll::Ready(Some(frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|source| source.again.is_empty() && source.rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.0.lock().as_ref().and_then(|source| {
            let again: usize = source.again.iter().map(Bytes::len).sum();
            Some(source.rest.size_hint().exact()? + again as u64)
        });
        exact.map(SizeHint::with_exact).unwrap_or_default()
    }
}

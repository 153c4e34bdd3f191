//! Sending a request again that met a kept connection just as the guest closed it.
//!
//! Nothing tells whether the guest had read it, so only an idempotent request is repeated, and once.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use std::time::Duration;

use http::{Extensions, Request, Response};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, Error},
    rt::{TokioExecutor, TokioTimer},
};

use crate::{Replay, connection::Connector, replay::Reader};

const IDLE_CONNECTIONS: usize = 8;
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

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

    /// Returns whether these are the first bytes since a write.
    pub(crate) fn note_read(&self) -> bool {
        self.has_answered.store(true, Relaxed);
        self.awaits_answer.swap(false, Relaxed)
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
    pooled: Client<Connector, Reader<Incoming>>,
    /// Keeps no connection, since any other that was kept may be closing too.
    fresh: Client<Connector, Reader<Incoming>>,
}

impl RepeatingClient {
    pub(crate) fn new(connector: Connector) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            // As E2B's proxy writes them. Some servers in guests read `Host` and not `host`.
            .http1_title_case_headers(true);
        Self {
            pooled: builder.build(connector.clone()),
            fresh: builder.pool_max_idle_per_host(0).build(connector),
        }
    }

    pub(crate) async fn request(&self, request: Request<Incoming>) -> Result<Response<Incoming>, Error> {
        let (head, body) = request.into_parts();
        let body = Replay::new(body);
        let first = body.start().expect("nothing has been read");
        let Some(spare_head) = head.method.is_idempotent().then(|| head.clone()) else {
            drop(body);
            return self.pooled.request(Request::from_parts(head, first)).await;
        };
        let error = match self.pooled.request(Request::from_parts(head, first)).await {
            Err(error) if was_stale(&error) => error,
            outcome => return outcome,
        };
        let Some(again) = body.start() else { return Err(error) };
        self.fresh.request(Request::from_parts(spare_head, again)).await
    }
}

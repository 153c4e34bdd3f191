//! Connections: one port for the API and for guests' traffic, and closing them without losing a request.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use aenv_proxy::Accepted;
use axum::{Router, body::Body};
use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;
use tower_service::Service;

use super::{
    Api, Front,
    input::{Domain, Peer},
    reset::reset,
    router,
    traffic::{Client, Traffic},
};

/// Longer than the SDKs keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(610);
const LARGEST_HEAD: u32 = 128 << 10;
const MOST_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that a guest that reads nothing holds up no other.
const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Server {
    api: Arc<Api>,
    front: Arc<Front>,
    router: Router,
    traffic: Arc<Traffic>,
    connections: TaskTracker,
    /// Requests to the API itself, which need the engine. Closed when answers start saying `Connection: close`.
    requests: TaskTracker,
}

impl Server {
    pub(crate) fn new(api: Arc<Api>, front: Front) -> Self {
        let (connections, requests) = (TaskTracker::new(), TaskTracker::new());
        let traffic = Arc::new(Traffic::new(api.clone(), connections.clone(), requests.clone()));
        Self { router: router(api.clone()), api, front: Arc::new(front), traffic, connections, requests }
    }

    /// Serves new connections for as long as it is polled. Those it has accepted go on after that.
    pub(crate) async fn accept(&self, listener: &TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => drop(self.connections.spawn(self.clone().serve(stream, peer))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    /// Tells clients to reconnect, closes the connections that stay idle for `grace`, and waits
    /// until the API has answered what it was asked.
    pub(crate) async fn stop_requests(&self, grace: Duration) {
        self.requests.close();
        tokio::time::sleep(grace).await;
        self.api.closing.cancel();
        self.requests.wait().await;
    }

    /// Waits until the last stream has ended.
    pub(crate) async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    async fn serve(self, stream: TcpStream, peer: SocketAddr) {
        // Streamed frames are small, and must not wait for each other.
        let _ = stream.set_nodelay(true);
        let Some(Accepted { stream, tls, http2, .. }) = self.greet(stream).await else { return };
        let (io, closing) = (TokioIo::new(stream), self.api.closing.clone());
        let asked = &AtomicBool::new(false);
        let service = service_fn(move |request| {
            asked.store(true, Ordering::Relaxed);
            self.clone().answer(request, Client { address: peer, tls })
        });
        // A connection's error is its client's or its guest's, and has been shown to the other by closing it.
        if http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).keep_alive_interval(IDLE).max_header_list_size(LARGEST_HEAD);
            builder.max_concurrent_streams(MOST_STREAMS).initial_stream_window_size(STREAM_WINDOW);
            builder.initial_connection_window_size(CONNECTION_WINDOW);
            let mut connection = Box::pin(builder.serve_connection(io, service));
            // Keep-alive starts only after the client's preface, and so does a graceful shutdown.
            let unasked = async {
                tokio::time::sleep(IDLE).await;
                if asked.load(Ordering::Relaxed) {
                    std::future::pending().await
                }
            };
            let ended = tokio::select! {
                ended = closing.run_until_cancelled(connection.as_mut()) => ended.is_some(),
                () = unasked => true,
            };
            if !ended && asked.load(Ordering::Relaxed) {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        } else {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(LARGEST_HEAD as usize);
            let mut connection = builder.serve_connection(io, service).with_upgrades();
            let end = match closing.run_until_cancelled(&mut connection).await {
                Some(end) => end,
                None => {
                    Pin::new(&mut connection).graceful_shutdown();
                    (&mut connection).await
                }
            };
            // The service never fails, so an error on our side is a body's.
            if end.is_err_and(|error| error.is_user())
                && let Some(stream) = connection.into_parts().map(|parts| parts.io.into_inner())
            {
                reset(stream).await;
            }
        }
    }

    async fn greet(&self, stream: TcpStream) -> Option<Accepted> {
        let Some(tls) = &self.front.tls else { return Some(stream.into()) };
        let accepting = tokio::time::timeout(IDLE, Box::pin(tls.accept(stream)));
        self.api.closing.run_until_cancelled(accepting).await?.ok()?.ok()
    }

    async fn answer(
        mut self,
        mut request: Request<Incoming>,
        client: Client,
    ) -> Result<Response<Body>, Infallible> {
        aenv_proxy::as_http1(&mut request);
        let (version, uri) = (request.version(), request.uri().clone());
        let mut response = match self.front.domains.route(&mut request) {
            Ok(None) => {
                self.annotate(&mut request, client);
                self.requests.track_future(self.router.call(request)).await?
            }
            Ok(Some(route)) => self.traffic.answer(route, request, &uri, client).await,
            Err(refusal) => refusal.response(None).map(Body::new),
        };
        let can_say_close =
            version != Version::HTTP_2 && response.status() != StatusCode::SWITCHING_PROTOCOLS;
        if self.requests.is_closed() && can_say_close {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    /// Tells the API's handlers how the client reached the node.
    fn annotate(&self, request: &mut Request<Incoming>, client: Client) {
        if let Some(domain) = self.front.domains.told() {
            request.extensions_mut().insert(Domain(domain.into()));
        }
        request.extensions_mut().insert(Peer(client.address));
        if client.tls {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
    }
}

//! Connections: one port for the API and for guests' traffic, and closing them without losing a request.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{Router, body::Body};
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;
use tower_service::Service;

use super::{Api, input::Peer, router, traffic};

/// Longer than the SDKs keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(610);
const LARGEST_HEAD: usize = 128 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Server {
    api: Arc<Api>,
    router: Router,
    connections: TaskTracker,
    /// Requests to the API itself, which need the engine. Closed when answers start saying `Connection: close`.
    requests: TaskTracker,
}

impl Server {
    pub(crate) fn new(api: Arc<Api>) -> Self {
        Self {
            router: router(api.clone()),
            api,
            connections: TaskTracker::new(),
            requests: TaskTracker::new(),
        }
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
        let service = service_fn(|request| self.answer(request, peer));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(LARGEST_HEAD);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
        // A connection's error is its client's or its guest's, and has been shown to the other by closing it.
        if self.api.closing.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        peer: SocketAddr,
    ) -> Result<Response<Body>, Infallible> {
        let mut response = match aenv_proxy::route(request.headers()) {
            Ok(None) => {
                request.extensions_mut().insert(Peer(peer));
                self.requests.track_future(self.router.clone().call(request)).await?
            }
            Ok(Some(target)) => match traffic::forward(&self.api, &target, request).await {
                Ok(response) => response.map(Body::new),
                Err(refusal) => refusal.response(Some(&target)).map(Body::new),
            },
            Err(refusal) => refusal.response(None).map(Body::new),
        };
        if self.requests.is_closed() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

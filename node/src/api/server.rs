//! Connections: one port for the API and for guests' traffic, and closing them without losing a request.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use aenv_protocol::api::reference::escape_namespace;
use axum::{Router, body::Body};
use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use hyper::body::Incoming;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;
use tower_service::Service;

use super::{
    metrics::Sampler,
    router::router,
    traffic::{Client, Traffic},
    wake::Waker,
    *,
};

/// How long an [`Endless`] answer's reader has to take its end.
const LAST_READ: Duration = Duration::from_secs(1);

/// Marks an answer that ends only when the node closes, and whose reader is not waited for then.
#[derive(Clone)]
pub(super) struct Endless;

#[derive(Clone)]
pub(crate) struct Server {
    /// Cancelled when the node takes no more requests.
    closing: CancellationToken,
    sampler: Arc<Sampler>,
    front: Arc<Front>,
    router: Router,
    traffic: Arc<Traffic>,
    connections: TaskTracker,
    /// Requests to the API itself, which need the engine. Closed when answers start saying `Connection: close`.
    requests: TaskTracker,
}

impl Server {
    pub(crate) fn new(parts: &Parts, front: Front) -> Self {
        let (connections, requests) = (TaskTracker::new(), TaskTracker::new());
        let closing = CancellationToken::new();
        let app = App::new(parts, front, &closing);
        let waker = Waker::new(parts.engine.clone(), closing.clone(), requests.clone());
        let traffic = Arc::new(Traffic::new(parts, app.0.signers.clone(), waker, connections.clone()));
        let (sampler, front) = (app.0.sampler.clone(), app.0.front.clone());
        Self { router: router(app), closing, sampler, front, traffic, connections, requests }
    }

    /// Never ends.
    pub(crate) fn sample_metrics(&self) -> impl Future<Output = ()> + use<> {
        self.sampler.clone().run()
    }

    /// Serves new connections for as long as it is polled. Those it has accepted go on after that.
    pub(crate) async fn accept(&self, listener: &TcpListener) {
        let serve = |stream, peer| drop(self.connections.spawn(self.clone().serve(stream, peer)));
        aenv_proxy::accept(listener, serve).await;
    }

    /// Tells clients to reconnect, closes the connections that stay idle for `grace`, and waits
    /// until the API has answered what it was asked.
    pub(crate) async fn stop_requests(&self, grace: Duration) {
        self.requests.close();
        tokio::time::sleep(grace).await;
        self.closing.cancel();
        self.requests.wait().await;
    }

    /// Waits until the last stream has ended.
    pub(crate) async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    async fn serve(self, stream: TcpStream, peer: SocketAddr) {
        let (front, closing) = (self.front.clone(), self.closing.clone());
        let (requests, is_endless) = (self.requests.clone(), &Arc::new(AtomicBool::new(false)));
        let answer = move |request, tls| {
            self.clone().answer(request, Client { address: peer, tls }, is_endless.clone())
        };
        let mut serving = pin!(aenv_proxy::serve(stream, front.tls.as_ref(), &closing, answer));
        if closing.run_until_cancelled(&mut serving).await.is_some() {
            return;
        }
        let abandoned = async {
            // On HTTP/2, other requests may share the connection.
            requests.wait().await;
            tokio::time::sleep(LAST_READ).await;
            is_endless.load(Ordering::Relaxed).then_some(())
        };
        tokio::select! {
            () = serving => {}
            Some(()) = abandoned => {}
        }
    }

    async fn answer(
        mut self,
        mut request: Request<Incoming>,
        client: Client,
        is_endless: Arc<AtomicBool>,
    ) -> Result<Response<Body>, Infallible> {
        aenv_proxy::as_http1(&mut request);
        let (version, uri) = (request.version(), request.uri().clone());
        let mut response = match self.front.domains.route(&mut request) {
            Ok(None) => {
                request.extensions_mut().insert(client);
                if client.tls {
                    request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
                }
                escape_namespace(&mut request);
                let response = self.requests.track_future(self.router.call(request)).await?;
                is_endless.fetch_or(response.extensions().get::<Endless>().is_some(), Ordering::Relaxed);
                response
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
}

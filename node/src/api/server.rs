//! The connections of the node's fronts, and closing them without losing a request.

use std::convert::Infallible;

use aenv_front::link::{self, Call};
use aenv_protocol::api::reference::escape_namespace;
use aenv_proxy::Domains;
use axum::{Router, body::Body};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::net::UnixListener;
use tokio_util::task::TaskTracker;
use tower_service::Service;

use super::{metrics::Sampler, router::router, traffic::Traffic, wake::Waker, *};

const ACCEPT_RETRY: std::time::Duration = std::time::Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Server {
    /// Cancelled when the node takes no more requests.
    closing: CancellationToken,
    sampler: Arc<Sampler>,
    router: Router,
    traffic: Arc<Traffic>,
    connections: TaskTracker,
    /// Those that need the engine. Closed when the node begins to stop.
    requests: TaskTracker,
}

impl Server {
    pub(crate) fn new(parts: &Parts, domains: Domains) -> Self {
        let (connections, requests) = (TaskTracker::new(), TaskTracker::new());
        let closing = CancellationToken::new();
        let app = App::new(parts, domains, &closing);
        let waker = Waker::new(parts, requests.clone());
        let traffic = Arc::new(Traffic::new(parts, app.0.signers.clone(), app.0.endings.clone(), waker));
        Self { sampler: app.0.sampler.clone(), router: router(app), closing, traffic, connections, requests }
    }

    /// Never ends.
    pub(crate) fn sample_metrics(&self) -> impl Future<Output = ()> + use<> {
        self.sampler.clone().run()
    }

    /// Serves new connections for as long as it is polled. Those it has accepted go on after that.
    pub(crate) async fn accept(&self, listener: UnixListener) {
        loop {
            let (Ok((stream, _)), this) = (listener.accept().await, self.clone()) else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            self.connections.spawn(async move {
                link::serve(stream, &this.closing, |request, call| this.clone().answer(request, call)).await;
            });
        }
    }

    /// From now on a failure may be the stop's doing, so a request that fails is left to the next node.
    pub(crate) fn begin_stop(&self) {
        self.requests.close();
    }

    /// Has the fronts hold further requests, and waits until the API has answered what it was asked.
    pub(crate) async fn stop_requests(&self) {
        self.closing.cancel();
        self.requests.wait().await;
    }

    /// Waits until the fronts have taken the last answer.
    pub(crate) async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    async fn answer(
        mut self,
        mut request: Request<Incoming>,
        call: Option<Call>,
    ) -> Result<Response<Body>, Infallible> {
        let Some(call) = call else {
            let answer = self.closing.run_until_cancelled(self.traffic.answer(request)).await;
            return Ok(answer.filter(|_| !self.closing.is_cancelled()).unwrap_or_else(|| link::again(false)));
        };
        let _counted = self.requests.token();
        if self.closing.is_cancelled() {
            return Ok(link::again(false));
        }
        request.extensions_mut().insert(call);
        escape_namespace(&mut request);
        let is_hurried = is_hurried(request.headers());
        let response = self.router.call(request).await?;
        let (status, is_stopping) = (response.status(), self.requests.is_closed());
        // A stop also ends the wait of starts for room.
        let has_waited = status == StatusCode::TOO_MANY_REQUESTS && !is_hurried;
        Ok(if is_stopping && (status.is_server_error() || has_waited) {
            link::again(!has_waited)
        } else {
            response
        })
    }
}

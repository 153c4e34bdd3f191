//! Connections: one port for the API and for guests' traffic.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use aenv_protocol::api::reference::escape_namespace;
use axum::{Router, response::Response};
use http::Request;
use hyper::body::Incoming;
use tokio::net::{TcpListener, TcpStream};
use tower_service::Service;

use super::{Front, api, traffic::refuse};

#[derive(Clone)]
pub(crate) struct Server {
    front: Arc<Front>,
    router: Router,
}

impl Server {
    pub(crate) fn new(front: Arc<Front>) -> Self {
        Self { router: api::router(front.clone()), front }
    }

    /// Serves new connections for as long as it is polled. Those it has accepted go on after that.
    pub(crate) async fn accept(&self, listener: TcpListener) {
        aenv_proxy::accept(&listener, |stream, peer| {
            drop(self.front.tasks.spawn(self.clone().serve(stream, peer)))
        })
        .await;
    }

    /// Closes idle connections, and waits until the last request and stream has ended.
    pub(crate) async fn finish(&self) {
        self.front.closing.cancel();
        self.front.tasks.close();
        self.front.tasks.wait().await;
    }

    async fn serve(self, stream: TcpStream, peer: SocketAddr) {
        let answer = |request, tls| self.clone().answer(request, peer, tls);
        aenv_proxy::serve(stream, self.front.tls.as_ref(), &self.front.closing, answer).await;
    }

    async fn answer(
        mut self,
        mut request: Request<Incoming>,
        peer: SocketAddr,
        tls: bool,
    ) -> Result<Response, Infallible> {
        aenv_proxy::as_http1(&mut request);
        let uri = request.uri().clone();
        let mut forwarded = aenv_proxy::forwarded(&request, &uri, peer.ip(), tls);
        for name in ["x-forwarded-for", "x-forwarded-proto"] {
            forwarded.remove(name).map(|value| request.headers_mut().insert(name, value));
        }
        match self.front.domains.route(&mut request) {
            Ok(None) => {
                escape_namespace(&mut request);
                self.router.call(request).await
            }
            Ok(Some(route)) => {
                // It is for the node to take off a leading `/proxy`.
                *request.uri_mut() = uri;
                Ok(self.front.carry(route, request).await)
            }
            Err(refusal) => Ok(refuse(refusal, None)),
        }
    }
}

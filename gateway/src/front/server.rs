//! Connections: one port for the API and for guests' traffic.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use aenv_protocol::api::reference::escape_namespace;
use aenv_proxy::{Port, Socket};
use axum::{Router, response::Response};
use http::Request;
use hyper::body::Incoming;
use tokio::net::TcpListener;
use tower_service::Service;

use super::{Front, api, traffic::refuse};

impl Front {
    /// Serves new connections for as long as it is polled. Those it has accepted go on after that.
    pub(crate) async fn accept(self: &Arc<Self>, listener: TcpListener) {
        let (router, mut port) = (api::router(self.clone()), Port::new(&listener, &self.closing));
        loop {
            self.tasks.spawn(self.clone().serve(router.clone(), port.accept().await));
        }
    }

    /// Closes idle connections, and waits until the last request and stream has ended.
    pub(crate) async fn finish(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn serve(self: Arc<Self>, router: Router, socket: Socket) {
        let peer = socket.peer;
        let answer = |request, tls| self.clone().answer(router.clone(), request, peer, tls);
        aenv_proxy::serve(socket, self.tls.as_ref(), &self.closing, answer).await;
    }

    async fn answer(
        self: Arc<Self>,
        mut router: Router,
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
        match self.domains.route(&mut request) {
            Ok(None) => {
                escape_namespace(&mut request);
                router.call(request).await
            }
            Ok(Some(route)) => {
                // It is for the node to take off a leading `/proxy`.
                *request.uri_mut() = uri;
                Ok(self.carry(route, request).await)
            }
            Err(refusal) => Ok(refuse(refusal, None)),
        }
    }
}

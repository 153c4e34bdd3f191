//! Clients' connections: one port for the API and for guests' traffic.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc};

use aenv_proxy::{Domains, Port, Socket, Tls};
use axum::body::Body;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use crate::{Dir, Settings, api, node::Node, server::Ending, traffic::Traffic};

/// Where a connection comes from, and how.
#[derive(Clone, Copy)]
pub(crate) struct Client {
    pub(crate) address: SocketAddr,
    pub(crate) tls: bool,
}

pub(crate) struct Clients {
    domains: Domains,
    tls: Option<Tls>,
    node: Arc<Node>,
    traffic: Traffic,
    ending: Ending,
}

impl Clients {
    pub(crate) fn new(
        dir: Dir,
        settings: Settings,
        node: Arc<Node>,
        ending: Ending,
    ) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            domains: Domains::new(&settings.domains).map_err(io::Error::other)?,
            tls: settings.certificate.as_ref().map(Tls::new).transpose().map_err(io::Error::other)?,
            traffic: Traffic::new(dir, node.clone(), settings.keys.into(), ending.work.clone()),
            node,
            ending,
        }))
    }

    /// Serves new connections until the front is retired. Those it has accepted go on after that.
    pub(crate) async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut port = Port::new(&listener, &self.ending.stopping);
        while let Some(socket) = self.ending.retiring.run_until_cancelled(port.accept()).await {
            self.ending.work.spawn(self.clone().serve(socket));
        }
    }

    async fn serve(self: Arc<Self>, socket: Socket) {
        let address = socket.peer;
        let answer = |request, tls| self.clone().answer(request, Client { address, tls });
        aenv_proxy::serve(socket, self.tls.as_ref(), &self.ending.retiring, answer).await;
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        client: Client,
    ) -> Result<Response<Body>, Infallible> {
        aenv_proxy::as_http1(&mut request);
        let uri = request.uri().clone();
        Ok(match self.domains.route(&mut request) {
            Ok(None) => api::forward(&self.node, request, client).await,
            Ok(Some(route)) => self.traffic.answer(route, request, &uri, client).await,
            Err(refusal) => refusal.response(None).map(Body::new),
        })
    }
}

//! Nodes that keep the cluster's routes, and leave every other request to a test's script.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use aenv_protocol::api::NO_ROOM;
use aenv_protocol::cluster::{
    Address, Claim, Feed, Found, KEY_HEADER, Load, Move, Owned, Sought, Status, UNSENT_HEADER, VERSION,
    Whereabouts,
};
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream;
use http::{Request, StatusCode, header, request::Parts};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::CLUSTER_KEY;

/// With `None`, the connection is cut.
type Script = Box<dyn Fn(&Parts) -> Option<Response> + Send>;

/// Each sandbox's node and epoch. Feeds never tell of a change, so bindings go stale as they can in life.
pub(super) type Owners = Arc<Mutex<BTreeMap<String, (String, u64)>>>;

pub(super) struct Node {
    pub(super) address: Address,
    owners: Owners,
    script: Mutex<Script>,
    /// The requests that went to the script.
    pub(super) seen: Mutex<Vec<(Parts, Bytes)>>,
    claims: Mutex<HashMap<String, Claim>>,
    /// While this is set, requests for the script wait, as in the front of a node that restarts.
    pub(super) holds: watch::Sender<bool>,
    /// Once cancelled, it takes connections and answers nothing.
    pub(super) frozen: CancellationToken,
    /// Once cancelled, it takes no connections, and keeps only its feeds.
    pub(super) closed: CancellationToken,
}

pub(super) fn error(status: u16, code: &str) -> Option<Response> {
    let body = Json(json!({ "code": status, "message": code, "error_code": code }));
    Some((StatusCode::from_u16(status).unwrap(), [(UNSENT_HEADER, "1")], body).into_response())
}

pub(super) fn no_room() -> Option<Response> {
    Some(([(http::header::RETRY_AFTER, "1")], error(429, NO_ROOM)?).into_response())
}

pub(super) fn ok(body: Value) -> Option<Response> {
    Some(Json(body).into_response())
}

impl Node {
    pub(super) async fn start(id: &str, owners: Owners) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let node = Arc::new(Self {
            address: Address { node: id.into(), url: format!("http://{}", listener.local_addr().unwrap()) },
            owners,
            script: Mutex::new(Box::new(|_| ok(json!([])))),
            seen: Mutex::default(),
            claims: Mutex::default(),
            holds: watch::Sender::new(false),
            frozen: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        tokio::spawn(node.clone().serve(listener));
        node
    }

    pub(super) fn answers(&self, script: impl Fn(&Parts) -> Option<Response> + Send + 'static) {
        *self.script.lock() = Box::new(script);
    }

    pub(super) fn requests(&self) -> usize {
        self.seen.lock().len()
    }

    pub(super) fn held(&self) -> usize {
        self.holds.receiver_count()
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Some(Ok((stream, _))) = self.closed.run_until_cancelled(listener.accept()).await {
            let node = self.clone();
            let service = service_fn(move |request| node.clone().answer(request));
            connections
                .spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades());
        }
        connections.detach_all();
    }

    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response, &'static str> {
        if self.frozen.is_cancelled() {
            std::future::pending::<()>().await;
        }
        if request.headers().contains_key(header::UPGRADE) {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut from, &mut to).await
            });
            let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, "echo")];
            return Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response());
        }
        let (head, body) = request.into_parts();
        if head.uri.path() == "/echo" {
            return Ok(Response::new(Body::new(body)));
        }
        let body = body.collect().await.map_err(|_| "cut")?.to_bytes();
        let is_insider = head.headers.get(KEY_HEADER).is_some_and(|key| key == CLUSTER_KEY);
        let route = head.uri.path().strip_prefix("/aenv/cluster/").filter(|_| is_insider);
        let mut response = match route.and_then(|route| self.cluster_route(route, &body)) {
            Some(response) => response,
            None => {
                self.holds.subscribe().wait_for(|holds| !holds).await.unwrap();
                let response = self.script.lock()(&head);
                self.seen.lock().push((head, body));
                response.ok_or("cut")?
            }
        };
        // So that a closed node is one that a request cannot be sent to.
        response.headers_mut().insert(header::CONNECTION, "close".parse().unwrap());
        Ok(response)
    }

    fn cluster_route(self: &Arc<Self>, route: &str, body: &[u8]) -> Option<Response> {
        match *Vec::from_iter(route.split('/')) {
            ["status"] => ok(json!(self.status())),
            ["feed"] => Some(self.feed()),
            ["search"] => match serde_json::from_slice(body).unwrap() {
                Sought::Receipt { key } => {
                    let had_it =
                        |it: &(Parts, _)| it.0.headers.get("idempotency-key").is_some_and(|it| *it == key);
                    ok(json!(self.seen.lock().iter().any(had_it).then(Found::default)))
                }
                _ => None,
            },
            ["claims"] => {
                let (claim, mut claims) =
                    (serde_json::from_slice::<Claim>(body).unwrap(), self.claims.lock());
                let holding = claims.entry(claim.key.clone()).or_insert(claim.clone());
                if claim.replaces.as_ref() == Some(&holding.node) {
                    *holding = claim;
                }
                ok(json!(holding))
            }
            ["sandboxes", id] => ok(json!(match self.owners.lock().get(id) {
                Some(&(ref node, epoch)) if *node == self.address.node => {
                    Whereabouts::Here { epoch, paused: true, memory_mib: 1, platform: None }
                }
                _ => Whereabouts::Absent,
            })),
            ["sandboxes", id, "move"] => {
                let (Move { to }, mut owners) = (serde_json::from_slice(body).unwrap(), self.owners.lock());
                let owner = owners.get_mut(id).unwrap();
                *owner = (to.node, owner.1 + 1);
                Some(StatusCode::NO_CONTENT.into_response())
            }
            _ => None,
        }
    }

    fn status(&self) -> Status {
        Status {
            version: VERSION,
            node: self.address.node.clone(),
            ready: true,
            capacity: Load { sandboxes: 100, memory_mib: 100 },
            default_memory_mib: 1,
            repository: Some("shared".into()),
            ..Status::default()
        }
    }

    fn feed(self: &Arc<Self>) -> Response {
        let owners = self.owners.lock();
        let own = owners.iter().filter(|(_, (node, _))| *node == self.address.node);
        let added = own.map(|(id, (_, epoch))| Owned { id: id.clone(), epoch: *epoch }).collect();
        let first = Feed { reset: true, status: Some(self.status()), added, ..Feed::default() };
        let lines = stream::unfold(first, async |line| {
            if !line.reset {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            Some((Ok::<_, Infallible>(format!("{}\n", json!(line))), Feed::default()))
        });
        Response::new(Body::from_stream(lines))
    }
}

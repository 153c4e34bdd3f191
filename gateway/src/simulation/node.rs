//! A node's cluster routes on a loopback socket, with no sandboxes behind them.

use std::{collections::HashMap, convert::Infallible, io, sync::Arc, time::Duration};

use aenv_protocol::cluster::{
    Address, Claim, Feed, KEY_HEADER, Load, Owned, Status, Template, VERSION, Whereabouts,
};
use axum::{
    Json, Router,
    body::Body,
    extract::{Path, Query, Request, State},
    middleware::{self, Next},
    response::IntoResponse,
    routing::{get, post},
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    sync::{broadcast, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

const MEMORY_MIB: u64 = 256;
const HEARTBEAT: Duration = Duration::from_millis(500);

pub(crate) struct Books {
    journal: String,
    position: u64,
    pub(crate) status: Status,
    /// What the feed has told of.
    owned: HashMap<String, u64>,
    templates: Vec<Template>,
    /// Answers that are ahead of the feed.
    pub(crate) unfed: HashMap<String, Whereabouts>,
    claims: HashMap<String, String>,
    /// How often it has been asked for a sandbox.
    pub(crate) questions: usize,
    /// How many feeds have begun with a reset.
    pub(crate) resets: usize,
}

pub(crate) struct Shared {
    pub(crate) books: Mutex<Books>,
    lines: broadcast::Sender<Vec<u8>>,
    /// While it is set, questions about sandboxes get no answer.
    pub(crate) stalled: watch::Sender<bool>,
}

/// It vanishes, with its connections, when it is dropped.
pub struct SimulatedNode {
    pub(crate) shared: Arc<Shared>,
    address: Address,
    server: AbortOnDropHandle<()>,
}

impl SimulatedNode {
    /// With room for `places` sandboxes.
    pub async fn start(id: &str, places: u64) -> io::Result<Self> {
        Self::start_on(id, places, "127.0.0.1:0").await
    }

    pub(crate) async fn start_on(id: &str, places: u64, socket: &str) -> io::Result<Self> {
        let status = Status {
            version: VERSION,
            node: id.into(),
            ready: true,
            capacity: Load { sandboxes: places, memory_mib: places * MEMORY_MIB },
            default_memory_mib: MEMORY_MIB,
            repository: Some("shared".into()),
            ..Status::default()
        };
        let books = Mutex::new(Books {
            journal: Uuid::new_v4().to_string(),
            position: 0,
            status,
            owned: HashMap::new(),
            templates: Vec::new(),
            unfed: HashMap::new(),
            claims: HashMap::new(),
            questions: 0,
            resets: 0,
        });
        let shared = Shared { books, lines: broadcast::channel(4096).0, stalled: watch::channel(false).0 };
        Self::serve(Arc::new(shared), socket).await
    }

    pub(crate) async fn serve(shared: Arc<Shared>, socket: &str) -> io::Result<Self> {
        let listener = TcpListener::bind(socket).await?;
        let node = shared.books.lock().status.node.clone();
        let address = Address { node, url: format!("http://{}", listener.local_addr()?) };
        let service = TowerToHyperService::new(routes(shared.clone()));
        let server = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).ok();
                let http = hyper::server::conn::http1::Builder::new();
                connections.spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
            }
        }));
        Ok(Self { shared, address, server })
    }

    /// Frees its port.
    pub async fn stop(self) {
        self.server.abort();
        self.server.await.ok();
    }

    /// Its ID and URL.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Starts and ends sandboxes, in one line of its feed.
    pub fn change(&self, started: Vec<String>, ended: Vec<String>) {
        let owned = |ids: Vec<String>| ids.into_iter().map(|id| Owned { id, epoch: 0 }).collect();
        self.tell(Feed { added: owned(started), removed: owned(ended), ..Feed::default() });
    }

    /// Comes to hold a template.
    pub fn hold(&self, name: &str) {
        let (id, name) = (Uuid::new_v4().simple().to_string(), Some(format!("{name}:default")));
        let template = Template { id, name, memory_mib: MEMORY_MIB, ..Template::default() };
        self.tell(Feed { templates: vec![template], ..Feed::default() });
    }

    pub(crate) fn tell(&self, line: Feed) {
        let mut books = self.shared.books.lock();
        books.owned.extend(line.added.iter().map(|it| (it.id.clone(), it.epoch)));
        for removed in &line.removed {
            books.owned.remove(&removed.id);
        }
        books.templates.extend(line.templates.iter().cloned());
        let sandboxes = books.owned.len() as u64;
        books.status.load = Load { sandboxes, memory_mib: sandboxes * MEMORY_MIB };
        books.position += 1;
        if self.shared.lines.receiver_count() > 0 {
            self.shared.lines.send(books.write(Feed { status: Some(books.status.clone()), ..line })).ok();
        }
    }
}

impl Books {
    fn write(&self, line: Feed) -> Vec<u8> {
        let line = Feed { journal: self.journal.clone(), position: self.position, ..line };
        let mut text = serde_json::to_vec(&line).expect("a line is JSON");
        text.push(b'\n');
        text
    }
}

type Node = State<Arc<Shared>>;

fn routes(shared: Arc<Shared>) -> Router {
    let authenticate = |request: Request, next: Next| async move {
        match request.headers().get(KEY_HEADER) {
            Some(offered) if super::key().matches(offered.as_bytes()) => next.run(request).await,
            _ => StatusCode::UNAUTHORIZED.into_response(),
        }
    };
    Router::new()
        .route("/aenv/cluster/status", get(status))
        .route("/aenv/cluster/feed", get(feed))
        .route("/aenv/cluster/sandboxes/{id}", get(whereabouts))
        .route("/aenv/cluster/claims", post(claim))
        .layer(middleware::from_fn(authenticate))
        .with_state(shared)
}

async fn status(State(node): Node) -> Json<Status> {
    Json(node.books.lock().status.clone())
}

async fn feed(State(node): Node, Query(query): Query<HashMap<String, String>>) -> Body {
    let mut books = node.books.lock();
    let mut first = Feed { status: Some(books.status.clone()), ..Feed::default() };
    if (query.get("journal"), query.get("after")) != (Some(&books.journal), Some(&books.position.to_string()))
    {
        books.resets += 1;
        let added = books.owned.iter().map(|(id, &epoch)| Owned { id: id.clone(), epoch }).collect();
        first = Feed { reset: true, added, templates: books.templates.clone(), ..first };
    }
    let rest = stream::unfold((node.clone(), node.lines.subscribe()), |(node, mut lines)| async move {
        let line = match timeout(HEARTBEAT, lines.recv()).await {
            Ok(line) => line.ok()?,
            Err(_) => node.books.lock().write(Feed::default()),
        };
        Some((line, (node, lines)))
    });
    Body::from_stream(stream::iter([books.write(first)]).chain(rest).map(Ok::<_, Infallible>))
}

async fn whereabouts(State(node): Node, Path(id): Path<String>) -> Json<Whereabouts> {
    node.books.lock().questions += 1;
    node.stalled.subscribe().wait_for(|stalled| !stalled).await.ok();
    let books = node.books.lock();
    let here = |&epoch| Whereabouts::Here { epoch, paused: false, memory_mib: MEMORY_MIB, platform: None };
    Json(books.unfed.get(&id).cloned().or(books.owned.get(&id).map(here)).unwrap_or(Whereabouts::Absent))
}

async fn claim(State(node): Node, Json(claim): Json<Claim>) -> Json<Claim> {
    let mut books = node.books.lock();
    let holder = books.claims.entry(claim.key.clone()).or_insert_with(|| claim.node.clone());
    if claim.replaces.as_ref() == Some(holder) {
        *holder = claim.node;
    }
    Json(Claim { key: claim.key, node: holder.clone(), replaces: None })
}
